//! Streams the text that follows a prompt, or holds a conversation.

#[path = "../common/mod.rs"]
mod common;
mod generator;
mod stop;
mod template;
#[cfg(test)]
mod tests;

use anyhow::{Result, ensure};
use candle_fp8::Format;
use clap::Parser;
use common::note;
use generator::{Generator, SamplingArgs};
use std::io::{BufRead, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;
use template::{ChatTemplate, Message};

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
    /// The most tokens to generate [default: 100, or 1024 for each answer of a chat]
    #[arg(long, short = 'n', visible_alias = "sample-len")]
    max_tokens: Option<usize>,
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
    let sampler = args.sampling.sampler()?;
    let prompt = read_prompt(args, stdin)?;
    let dir = args.model.folder(common::GRANITE)?;
    let (config, tokenizer) = (args.model.config(&dir)?, common::tokenizer(&dir)?);
    let template = args.chat.then(|| ChatTemplate::from_dir(&dir)).transpose()?;
    let mut end_tokens = common::end_tokens(&dir)?;
    // Some instruct models name the token that ends a turn only in the tokenizer's config.
    end_tokens.extend(
        template.as_ref().and_then(|template| tokenizer.token_to_id(template.eos_token()?)),
    );

    let (start, device) = (Instant::now(), args.model.device());
    let model = args.model.load(&dir, &config, Some(Format::FP8_BLOCK), &device)?;
    let (size, seconds) = (common::mebibytes(model.weight_bytes()), start.elapsed().as_secs_f64());
    note!("Loaded {size:.0} MiB of weights on {:?} in {seconds:.1} s", device.location());
    let mut generator = Generator::new(&model, &tokenizer, args, sampler, end_tokens)?;

    let Some(template) = template else {
        let prompt = prompt.as_deref().unwrap_or("The sky is blue because");
        return generator.complete(&common::encode(&tokenizer, prompt)?, stdout).map(drop);
    };
    let mut messages =
        Vec::from_iter(args.system.as_deref().map(|text| Message::new("system", text)));
    let mut answer = |question: &str| -> Result<()> {
        messages.push(Message::new("user", question));
        let answer = generator.complete(&template.encode(&messages, &tokenizer)?, stdout)?;
        messages.push(Message::answer(&answer));
        Ok(())
    };
    match prompt {
        Some(question) => answer(&question),
        None => {
            while let Some(question) = next_question(stdin)? {
                answer(&question)?;
            }
            Ok(())
        }
    }
}

fn read_prompt(args: &Args, stdin: &mut impl BufRead) -> Result<Option<String>> {
    let text = match &args.prompt_file {
        None => return Ok(args.prompt.clone()),
        Some(path) if path == Path::new("-") => {
            let mut bytes = Vec::new();
            stdin.read_to_end(&mut bytes)?;
            common::with_unix_lines(&decode(&bytes)?)
        }
        Some(path) => common::with_unix_lines(&candle_fp8::read_text(path)?),
    };
    Ok(Some(text.strip_suffix('\n').unwrap_or(&text).into()))
}

/// The next line that is not blank.
fn next_question(stdin: &mut impl BufRead) -> Result<Option<String>> {
    loop {
        if std::io::stdin().is_terminal() {
            write!(std::io::stderr(), "> ")?;
        }
        let Some(line) = stdin.split(b'\n').next() else { return Ok(None) };
        let line = decode(&line?)?;
        if !line.trim().is_empty() {
            return Ok(Some(line.trim_end_matches('\r').into()));
        }
    }
}

fn decode(bytes: &[u8]) -> Result<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!is_malformed, "stdin is not valid text; expected UTF-8");
    Ok(text.into())
}
