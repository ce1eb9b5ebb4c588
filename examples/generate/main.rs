//! Streams the text that follows a prompt, or holds a conversation.

mod answer;
#[path = "../common/mod.rs"]
mod common;
mod draft;
mod generator;
mod sampling;
mod steps;
mod stop;
mod stream;
mod template;
#[cfg(test)]
mod tests;
mod tojson;

use anyhow::{Context, Result, ensure};
use candle_fp8::Format;
use candle_fp8::models::DecoderConfig;
use clap::Parser;
use common::{files, note, tokens};
use generator::Generator;
use sampling::{Sampler, SamplingArgs};
use std::io::{BufRead, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;
use template::{ChatTemplate, Message, TemplateArgs, Variables};
use tokenizers::Tokenizer;

/// Continues a prompt, or chats. The default model is Granite 3.1 1B-A400M, and a checkpoint that is
/// not yet quantized becomes fp8-block on load
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    model: common::ModelArgs,
    /// The text to continue or, with --chat, the message to answer [default: "The sky is blue because"]
    #[arg(long)]
    prompt: Option<String>,
    /// Reads the prompt from a file, or from stdin for `-`. One line break at its end is dropped
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompt_file: Option<PathBuf>,
    /// Applies the model's chat template. With no prompt, it answers each line of stdin in turn
    #[arg(long)]
    chat: bool,
    /// The system message of the chat
    #[arg(long, requires = "chat", value_name = "TEXT")]
    system: Option<String>,
    #[command(flatten)]
    template: TemplateArgs,
    /// The most tokens to generate [default: 100, or 1024 for each answer of a chat]
    #[arg(long, short = 'n', visible_alias = "sample-len")]
    max_tokens: Option<usize>,
    /// The most tokens that a step guesses from the text so far; 0 turns speculation off
    /// [default: 3 on the CPU, 7 on a GPU]
    #[arg(long, value_name = "N")]
    draft_tokens: Option<usize>,
    /// Prints to stderr the token ids that the model continues
    #[arg(long)]
    show_token_ids: bool,
    #[command(flatten)]
    sampling: SamplingArgs,
}

fn main() -> Result<()> {
    common::main(|args, stdout| run(&args, &mut std::io::stdin().lock(), stdout))
}

fn run(args: &Args, stdin: &mut impl BufRead, stdout: &mut impl Write) -> Result<()> {
    let (variables, prompt) = (args.template.variables()?, read_prompt(args, stdin)?);
    let system = || Vec::from_iter(args.system.iter().map(|text| Message::new("system", text)));
    // Whatever is wrong with the small files or the prompt shows before the weights are touched.
    let (dir, (files, prompt)) = args.model.folder_with(common::GRANITE, |dir| {
        let files = ModelFiles::read(dir, args, &variables)?;
        let tokens = prompt.as_ref().map(|text| files.encode(&mut system(), text)).transpose()?;
        Ok((files, tokens))
    })?;

    let (start, device) = (Instant::now(), args.model.device());
    let model = args.model.load(&dir, &files.config, Some(Format::FP8_BLOCK), &device)?;
    let (size, seconds) = (common::mebibytes(model.weight_bytes()), start.elapsed().as_secs_f64());
    note!("Loaded {size:.0} MiB of weights on {:?} in {seconds:.1} s", device.location());
    let mut generator = Generator::new(&model, &device, &files, args)?;
    if let Some(prompt) = prompt {
        return generator.complete(&prompt, stdout).map(drop);
    }

    let mut messages = system();
    while let Some(question) = next_question(stdin)? {
        let earlier = messages.len();
        match files.encode(&mut messages, &question) {
            Ok(prompt) => {
                let lasting = files.lasting_tokens(&messages, &prompt);
                let answer = generator.complete_turn(&prompt, lasting, stdout)?;
                messages.push(Message::answer(&answer));
                // Mistral's templates raise on an empty answer, and would end the chat.
                if answer.is_empty() && files.next_turn(&messages).is_err() {
                    note!(
                        "This turn is left out, since the chat cannot go on from its empty answer."
                    );
                    messages.truncate(earlier);
                }
            }
            Err(error) if error.is::<minijinja::Error>() => return Err(error),
            Err(error) => {
                note!("This message is left out. With the chat so far, {error:#}");
                messages.truncate(earlier);
            }
        }
    }
    Ok(())
}

/// What a model's folder holds besides the weights.
struct ModelFiles {
    config: DecoderConfig,
    tokenizer: Tokenizer,
    /// Only for a chat.
    template: Option<ChatTemplate>,
    sampler: Sampler,
    end_tokens: Vec<u32>,
}

impl ModelFiles {
    fn read(dir: &Path, args: &Args, variables: &Variables) -> Result<Self> {
        let (config, tokenizer) = (args.model.config(dir)?, common::tokenizer(dir)?);
        let template = args.chat.then(|| ChatTemplate::from_dir(dir, variables)).transpose()?;
        let mut end_tokens = common::end_tokens(dir)?;
        // Some instruct models name the token that ends a turn only in the tokenizer's config.
        end_tokens.extend(
            template.as_ref().and_then(|template| tokenizer.token_to_id(template.eos_token()?)),
        );
        let sampler = Sampler::new(&args.sampling, dir)?;
        Ok(Self { config, tokenizer, template, sampler, end_tokens })
    }

    /// The tokens for the model to continue. In a chat, `text` joins the `messages`.
    fn encode(&self, messages: &mut Vec<Message>, text: &str) -> Result<Vec<u32>> {
        let Some(template) = &self.template else {
            return tokens::encode_for(&self.config, &self.tokenizer, text, true);
        };
        messages.push(Message::new("user", text));
        tokens::encode_for(&self.config, &self.tokenizer, &template.render(messages)?, false)
    }

    /// How much of `prompt`, the tokens of `messages`, the template leaves as it is in the next turn.
    fn lasting_tokens(&self, messages: &[Message], prompt: &[u32]) -> usize {
        let answered = [messages, &[Message::answer("?")]].concat();
        // If no further turn fits, nothing needs to last.
        self.next_turn(&answered).map_or(0, |next| steps::common_start(prompt, &next))
    }

    /// The tokens of `messages` and of one more question.
    fn next_turn(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode(&mut messages.to_vec(), "?")
    }
}

/// `None` if the messages of a chat come from stdin.
fn read_prompt(args: &Args, stdin: &mut impl BufRead) -> Result<Option<String>> {
    let text = match &args.prompt_file {
        None => {
            let default = (!args.chat).then(|| "The sky is blue because".into());
            return Ok(args.prompt.clone().or(default));
        }
        Some(path) if path == Path::new("-") => files::decode(stdin).context("stdin")?,
        Some(path) => files::read_text(path)?,
    };
    let text = common::with_unix_lines(&text);
    Ok(Some(text.strip_suffix('\n').unwrap_or(&text).into()))
}

/// The next line that is text, and not blank.
fn next_question(stdin: &mut impl BufRead) -> Result<Option<String>> {
    loop {
        if std::io::stdin().is_terminal() {
            write!(std::io::stderr(), "> ")?;
        }
        let Some(line) = stdin.split(b'\n').next() else { return Ok(None) };
        match decode_line(&line?) {
            Ok(line) if line.trim().is_empty() => {}
            Ok(line) => return Ok(Some(line.trim_end_matches('\r').into())),
            Err(error) => note!("This line is left out: {error}"),
        }
    }
}

fn decode_line(bytes: &[u8]) -> Result<String> {
    // The later lines of UTF-16 have no byte-order mark, and would pass for UTF-8.
    ensure!(!bytes.contains(&0), "it holds a zero byte, as UTF-16 does; expected UTF-8");
    files::decode(bytes)
}
