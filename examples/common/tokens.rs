//! A model's tokenizer, as transformers builds it from `tokenizer.json` and the files beside it.

use super::files::{optional_json, read_text};
use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use candle_fp8::models::DecoderConfig;
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::Path;
use std::str::FromStr;
use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::{fuse::Fuse, sequence::Sequence, strip::Strip};
use tokenizers::normalizers::{NormalizerWrapper, Replace};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, Tokenizer};

/// Vocabularies that only transformers can turn into a `tokenizer.json`.
const OTHER_FORMATS: [&str; 6] =
    ["tiktoken.model", "tokenizer.model", "spiece.model", "tekken.json", "vocab.json", "vocab.txt"];
/// The start of a text has at most this many tokens more than the whole, from the word that is cut.
const CUT_TOKENS: usize = 1024;

pub fn tokenizer(dir: &Path) -> Result<Tokenizer> {
    let path = dir.join("tokenizer.json");
    if path.symlink_metadata().is_err() {
        return Err(no_tokenizer(dir));
    }
    let about = |error| anyhow!("{}: {error}", path.display());
    let mut tokenizer = Tokenizer::from_str(&read_text(&path)?).map_err(about)?;
    // These are left over from training. Like transformers, do not let them change a prompt.
    tokenizer.with_padding(None).with_truncation(None).map_err(about)?;

    let config = optional_json(&dir.join("tokenizer_config.json"))?;
    if is_llama(dir, &config, &tokenizer)? {
        set_llama_spaces(&mut tokenizer, &config).map_err(about)?;
    }
    let listed = listed_tokens(dir, &config, &tokenizer)?;
    tokenizer.add_tokens(listed).map_err(about)?;
    let mut special = Vec::from_iter(named_tokens(dir, &config)?.into_values());
    for key in ["additional_special_tokens", "extra_special_tokens"] {
        let list = config[key].as_array().into_iter().flatten();
        special.extend(list.filter_map(|token| added_token(token, true)));
    }
    let added = tokenizer.get_added_vocabulary().get_vocab();
    special.retain(|token| !added.contains_key(&token.content));
    tokenizer.add_tokens(special).map_err(about)?;
    Ok(tokenizer)
}

fn no_tokenizer(dir: &Path) -> Error {
    let found: Vec<_> = OTHER_FORMATS.into_iter().filter(|file| dir.join(file).exists()).collect();
    let dir = dir.display();
    if found.is_empty() {
        return anyhow!("{dir} has no tokenizer.json; copy it there from the original model");
    }
    anyhow!(
        "{dir} has no tokenizer.json, only {}. Convert that with transformers \
         (`AutoTokenizer.save_pretrained`, or `convert_tiktoken_to_fast` for tiktoken), and pass \
         a folder that holds the model and the new file as --model",
        found.join(" and ")
    )
}

/// Whether transformers takes only the vocabulary from the file, and builds Llama's tokenizer on it.
fn is_llama(dir: &Path, config: &Value, tokenizer: &Tokenizer) -> Result<bool> {
    let class = config["tokenizer_class"].as_str().unwrap_or_default();
    // Byte-level vocabularies, such as DeepSeek's, name that class too.
    let steps =
        serde_json::to_string(&(tokenizer.get_normalizer(), tokenizer.get_pre_tokenizer()))?;
    if !(class.starts_with("LlamaTokenizer") && steps.contains('▁')) {
        return Ok(false);
    }
    let model = optional_json(&dir.join("config.json"))?;
    Ok(!matches!(model["model_type"].as_str(), Some("mistral" | "ministral" | "mixtral")))
}

/// Old Llama files put a `▁` after every special token, whatever the config says.
fn set_llama_spaces(tokenizer: &mut Tokenizer, config: &Value) -> tokenizers::Result<()> {
    let scheme = match (config["add_prefix_space"].as_bool(), config["legacy"].as_bool()) {
        (Some(false), _) => PrependScheme::Never,
        (_, Some(true)) => PrependScheme::Always,
        _ => PrependScheme::First,
    };
    let mut steps =
        vec![Replace::new("▁", " ")?.into(), ByteFallback::new().into(), Fuse::new().into()];
    steps.extend((scheme != PrependScheme::Never).then(|| Strip::new(' ', 1, 0).into()));
    tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
    tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
    tokenizer.with_decoder(Some(Sequence::new(steps)));
    Ok(())
}

/// The tokens of `added_tokens_decoder` or else of `added_tokens.json`, in the order of their ids.
fn listed_tokens(dir: &Path, config: &Value, tokenizer: &Tokenizer) -> Result<Vec<AddedToken>> {
    let mut tokens = BTreeMap::new();
    if let Some(listed) = config["added_tokens_decoder"].as_object() {
        for (id, token) in listed {
            let Some((id, token)) = id.parse::<u64>().ok().zip(added_token(token, false)) else {
                bail!(
                    "`added_tokens_decoder` in tokenizer_config.json has {id}: {token}; \
                     expected an id and a token's `content`"
                )
            };
            tokens.insert(id, token);
        }
    } else if let Value::Object(listed) = optional_json(&dir.join("added_tokens.json"))? {
        let (added, named) = (tokenizer.get_added_vocabulary(), named_tokens(dir, config)?);
        for (text, id) in listed.iter().filter(|(text, _)| !added.get_vocab().contains_key(*text)) {
            let context = || format!("added_tokens.json has {id} for `{text}`; expected an id");
            let is_special = named.values().any(|token| token.content == *text);
            tokens.insert(id.as_u64().with_context(context)?, AddedToken::from(text, is_special));
        }
    }
    Ok(tokens.into_values().collect())
}

/// `bos_token` and its like. `config` is `tokenizer_config.json`.
pub fn named_tokens(dir: &Path, config: &Value) -> Result<BTreeMap<String, AddedToken>> {
    let map = optional_json(&dir.join("special_tokens_map.json"))?;
    let entries = [&map, config].into_iter().filter_map(Value::as_object).flatten();
    let named = entries.filter(|(name, _)| name.ends_with("_token"));
    Ok(named.filter_map(|(name, token)| Some((name.clone(), added_token(token, true)?))).collect())
}

/// From its text, or from an object with its `content` and flags.
fn added_token(value: &Value, is_special: bool) -> Option<AddedToken> {
    let flag = |name: &str| value[name].as_bool();
    let is_special = is_special || flag("special") == Some(true);
    Some(AddedToken {
        content: value.get("content").unwrap_or(value).as_str()?.into(),
        single_word: flag("single_word").unwrap_or(false),
        lstrip: flag("lstrip").unwrap_or(false),
        rstrip: flag("rstrip").unwrap_or(false),
        normalized: flag("normalized").unwrap_or(!is_special),
        special: is_special,
    })
}

pub fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    ids(tokenizer, text, true)
}

fn ids(tokenizer: &Tokenizer, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
    Ok(tokenizer.encode(text, add_special_tokens).map_err(Error::msg)?.get_ids().to_vec())
}

/// The tokens of `text`, if the model can take them. Ever longer starts of the text are tried, so
/// the work grows with the context and not with a text that is far past it.
pub fn encode_for(
    model: &DecoderConfig,
    tokenizer: &Tokenizer,
    text: &str,
    add_special_tokens: bool,
) -> Result<Vec<u32>> {
    let (context, words) = (model.context(), model.vocab_size());
    let mut bytes = (context + CUT_TOKENS).saturating_mul(2);
    while bytes < text.len() / 2 {
        let start = &text[..text.floor_char_boundary(bytes)];
        ensure!(
            ids(tokenizer, start, false)?.len() <= context + CUT_TOKENS,
            "the text is past the model's context of {context} tokens in its first {} of {} bytes",
            start.len(),
            text.len()
        );
        bytes *= 2;
    }
    let tokens = ids(tokenizer, text, add_special_tokens)?;
    let count = tokens.len();
    ensure!(count > 0, "the text has no tokens");
    ensure!(count <= context, "the text has {count} tokens, past the model's context of {context}");
    if let Some(&id) = tokens.iter().find(|&&id| id as usize >= words) {
        let token = tokenizer.id_to_token(id).unwrap_or_default();
        bail!(
            "the text holds `{token}`, whose id {id} is outside the model's vocabulary of {words}"
        )
    }
    Ok(tokens)
}
