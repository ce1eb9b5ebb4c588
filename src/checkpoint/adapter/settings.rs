//! PEFT's `LoraConfig`, which gives each layer its scale.

use crate::checkpoint::files::json::Fields;
use crate::checkpoint::files::text::parse_json;
use crate::error::about;
use candle_core::{Error, Result, bail};
use fancy_regex::Regex;
use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value};
use std::collections::HashMap;
use std::fmt;

const READ: [&str; 7] =
    ["peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", INIT];
/// Keys that concern only training, or that only say which tensors there are.
const IGNORED: [&str; 21] = [
    "astra_config",
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_core",
    "modules_to_save",
    "peft_version",
    "qalora_group_size",
    "revision",
    "target_modules",
    "task_type",
];
const INIT: &str = "init_lora_weights";
/// The others, such as PiSSA, also change the base weights when PEFT loads the adapter.
const PLAIN_INITS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
/// PEFT's rank and alpha.
const DEFAULT: f64 = 8.;

/// The config of the layers under one prefix.
pub(super) struct Settings {
    prefix: String,
    ranks: ByPattern,
    alphas: ByPattern,
    is_rank_stabilized: bool,
}

impl Settings {
    /// One config, or diffusers' several, whose keys each begin with the name of a model.
    pub(super) fn parse(text: &str) -> Result<Vec<Self>> {
        let json = parse_json(text)?;
        let orders: HashMap<String, Order> = json5::from_str(text).map_err(Error::wrap)?;
        let entries = || json.as_object().into_iter().flatten();
        let models = entries().filter_map(|(key, _)| key.strip_suffix(".r"));
        let mut prefixes: Vec<_> = models.map(|model| format!("{model}.")).collect();
        if prefixes.is_empty() {
            prefixes.push(String::new());
        }
        let read = |prefix: String| {
            let own = |(key, value): (&String, &Value)| {
                Some((key.strip_prefix(&prefix)?.to_owned(), value.clone()))
            };
            let config = Value::from(Map::from_iter(entries().filter_map(own)));
            require_plain(&config)?;
            let by_pattern = |usual, key| {
                ByPattern::new(&config, usual, key, orders.get(&format!("{prefix}{key}")))
            };
            Ok(Self {
                ranks: by_pattern("r", "rank_pattern")?,
                alphas: by_pattern("lora_alpha", "alpha_pattern")?,
                is_rank_stabilized: config.flag("use_rslora")?,
                prefix,
            })
        };
        prefixes.into_iter().map(read).collect()
    }

    /// Of the `layer` whose factors have this `rank`, if these settings are for it.
    pub(super) fn scale(&self, layer: &str, rank: usize) -> Option<Result<f64>> {
        let module = layer.strip_prefix(&self.prefix)?;
        let module = module.strip_prefix("base_model.model.").unwrap_or(module);
        let (expected, rank) = (self.ranks.get(module), rank as f64);
        if rank != expected {
            let error =
                format!("the rank is {rank}; expected {expected}, by `r` and `rank_pattern`");
            return Some(Err(Error::msg(error)));
        }
        Some(Ok(self.alphas.get(module) / if self.is_rank_stabilized { rank.sqrt() } else { rank }))
    }
}

/// Any other key that is set may change what the adapter computes, as `use_dora` does.
fn require_plain(config: &Value) -> Result<()> {
    if let Some(kind) = config.text("peft_type")?.filter(|kind| kind != "lora") {
        bail!("`peft_type` is {}, which is not supported; expected LORA", kind.to_uppercase())
    }
    if let Some(Value::String(init)) = config.field(INIT)
        && !PLAIN_INITS.contains(&&*init.to_lowercase())
    {
        bail!(
            "`{INIT}` is {init}, which changes the base weights; expected an adapter that PEFT has \
             converted to plain LoRA"
        )
    }
    for (key, value) in config.as_object().into_iter().flatten() {
        let is_unset = match value {
            Value::Array(values) => values.is_empty(),
            Value::Object(values) => values.is_empty(),
            value => value.is_null() || *value == false,
        };
        if !(is_unset || READ.contains(&&**key) || IGNORED.contains(&&**key)) {
            let what = match &**key {
                "use_dora" => "DoRA",
                "target_parameters" => "an adapter on routed experts or other bare parameters",
                _ => "this setting",
            };
            bail!("`{key}` is {value}, and {what} is not supported; expected plain LoRA")
        }
    }
    Ok(())
}

/// A number for each module: that of the first pattern which matches the end of its name.
struct ByPattern {
    patterns: Vec<(Regex, f64)>,
    usual: f64,
}

impl ByPattern {
    fn new(config: &Value, usual: &str, key: &str, order: Option<&Order>) -> Result<Self> {
        let mut patterns = Vec::new();
        if let (Some(numbers), Some(Order::Of(Keys(keys)))) = (config.object(key)?, order) {
            for pattern in keys {
                let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$"));
                let regex =
                    regex.map_err(|error| about(format!("`{key}` has {pattern}"), error))?;
                patterns.push((regex, numbers.required(pattern).map_err(|e| about(key, e))?));
            }
        }
        Ok(Self { patterns, usual: config.optional(usual)?.unwrap_or(DEFAULT) })
    }

    fn get(&self, module: &str) -> f64 {
        let matches = |(regex, _): &&(Regex, f64)| regex.is_match(module).unwrap_or(false);
        self.patterns.iter().find(matches).map_or(self.usual, |&(_, number)| number)
    }
}

/// The keys of an object in the order of its text, which a `Value` loses.
#[derive(serde::Deserialize)]
#[serde(untagged)]
enum Order {
    Of(Keys),
    NoObject(IgnoredAny),
}

#[derive(Default)]
struct Keys(Vec<String>);

impl<'de> Deserialize<'de> for Keys {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> std::result::Result<Self, D::Error> {
        parser.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Keys {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> std::result::Result<Self, A::Error> {
        while let Some((key, IgnoredAny)) = map.next_entry()? {
            self.0.push(key);
        }
        Ok(self)
    }
}
