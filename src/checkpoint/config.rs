//! What a loader needs to know besides the tensors.

use super::adapter::beside;
use super::dialect;
use super::dialect::scheme::Scheme;
use super::files::folder::Folder;
use super::files::json::{Fields, with_defaults};
use super::files::listing::{config_dir, is_listed};
use super::files::text::read_json;
use super::read_log::ReadLog;
use crate::adapter::{Adapters, ByLayer};
use crate::error::about;
use crate::format::{Format, Recipe};
use crate::ops::offload::Offload;
use crate::weight::ActivationPolicy;
use candle_core::{Result, bail};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// A checkpoint's scheme, a format to quantize to on load, and an activation policy.
///
/// Prefer [`Self::from_dir`], which also learns each tensor's stored dtype. The type also
/// deserializes from the value of `quantization_config`, and its default declares nothing; the
/// loader then infers dtypes from values. Clones are cheap.
///
/// ```
/// use candle_fp8::{ActivationPolicy, QuantConfig};
///
/// #[derive(serde::Deserialize)]
/// struct Config {
///     #[serde(default)]
///     quantization_config: QuantConfig,
/// }
///
/// let json = r#"{"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}"#;
/// let config: Config = serde_json::from_str(json)?;
/// let quant = config.quantization_config.with_policy(ActivationPolicy::Unquantized);
/// assert!(quant.is_quantized());
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct QuantConfig {
    pub(crate) scheme: Arc<Scheme>,
    pub(crate) folder: Arc<Folder>,
    pub(crate) on_load: Option<Recipe>,
    pub(crate) policy: ActivationPolicy,
    /// The PEFT adapter beside the weights.
    pub(super) own_adapter: Arc<ByLayer>,
    pub(super) adapters: Option<Adapters>,
    pub(crate) offload: Option<Offload>,
    /// Set while a layer loads, so that the layers inside it add to one log.
    pub(super) read_log: Option<Arc<ReadLog>>,
    pub(super) allows_unused: bool,
    pub(super) allows_large_scales: bool,
    /// How many have been logged, by this config and its clones.
    pub(super) warnings: Arc<AtomicUsize>,
}

// candle's tensors are not marked so, but nothing writes to those of an adapter.
impl UnwindSafe for QuantConfig {}
impl RefUnwindSafe for QuantConfig {}

impl QuantConfig {
    /// Reads the scheme from `config.json`, `hf_quant_config.json` or `params.json`, and checks the
    /// safetensors files against their headers. `path` is as for [`Checkpoint::open`](crate::Checkpoint::open).
    ///
    /// The layers that load with this config apply a PEFT adapter that lies beside the weights.
    pub fn from_dir(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let scheme = find_scheme(path)?;
        let folder = Arc::new(Folder::read(path)?);
        if scheme.is_none() && folder.files.is_empty() {
            beside::refuse(path, "the weights of its model beside it")?;
            bail!(
                "{} has no config.json and no weights; expected one model, such as a diffusers \
                 pipeline's `transformer` folder",
                path.display()
            )
        }
        let scheme = Arc::new(scheme.unwrap_or_default());
        let own_adapter = Arc::new(beside::read(path, &folder)?);
        Ok(Self { scheme, folder, own_adapter, ..Self::default() })
    }

    /// Quantizes BF16, F16 and F32 weights as they load. Routers, and weights that are stored
    /// quantized, stay as they are.
    ///
    /// An output layer usually wants its own setting: `None`, or [`Format::Fp8Channel`].
    pub fn with_quantize_on_load(self, format: impl Into<Option<Format>>) -> Self {
        self.with_recipe_on_load(format.into().map(Recipe::for_weights))
    }

    /// [`Self::with_quantize_on_load`] with a recipe other than [`Recipe::for_weights`].
    pub fn with_recipe_on_load(self, recipe: impl Into<Option<Recipe>>) -> Self {
        Self { on_load: recipe.into(), ..self }
    }

    /// Sets the activation policy.
    pub fn with_policy(self, policy: ActivationPolicy) -> Self {
        Self { policy, ..self }
    }

    /// The linear layers and dense MLPs that load with this config apply `adapters`, whatever those
    /// hold now or later. Such an MLP takes one launch more, also while it has no adapter.
    pub fn with_adapters(self, adapters: &Adapters) -> Self {
        Self { adapters: Some(adapters.clone()), ..self }
    }

    /// The routed experts and embeddings that load with this config stay in host memory, and share
    /// the GPU memory of `offload`.
    pub fn with_offload(self, offload: &Offload) -> Self {
        Self { offload: Some(offload.clone()), ..self }
    }

    /// With `false`, says that your model loads the modules that a layer leaves unread.
    ///
    /// By default a layer refuses a neighbouring module that it does not run, such as a shared
    /// expert that its config leaves out, since dropping it changes the output. A tensor that only
    /// the layer could have used is an error either way.
    pub fn with_unused_tensor_warnings(self, enabled: bool) -> Self {
        Self { allows_unused: !enabled, ..self }
    }

    /// With `true`, says that FP8 scales above 32 are meant.
    ///
    /// By default they are refused: they stand for weights in the tens of thousands, and come from
    /// tools that store the reciprocals of the scales.
    pub fn with_large_scales(self, allowed: bool) -> Self {
        Self { allows_large_scales: allowed, ..self }
    }

    /// Whether the checkpoint declares a quantization scheme, in its config or as ComfyUI does.
    pub fn is_quantized(&self) -> bool {
        !self.scheme.rules.is_empty() || self.folder.comfy.is_declared
    }

    /// Whether FP8 tensors were simply cast. Anywhere else, one without a scale has lost it.
    pub(super) fn is_cast(&self) -> bool {
        self.folder.is_unscaled && !self.is_quantized()
    }

    /// The activation policy.
    pub fn policy(&self) -> ActivationPolicy {
        self.policy
    }

    /// A config that records which tensors it and its clones read, for [`Self::check_all_read`] and
    /// [`Self::unread`]. Its layers refuse every tensor that they leave unread, whatever
    /// [`Self::with_unused_tensor_warnings`] says.
    ///
    /// ```
    /// use candle_core::{DType, Device};
    /// use candle_fp8::{Checkpoint, QuantLinear};
    ///
    /// // SAFETY: nothing changes the files while they are mapped.
    /// let checkpoint = unsafe { Checkpoint::open("tests/data/mistral-bf16")? };
    /// let vb = checkpoint.var_builder(DType::F32, &Device::Cpu).pp("model.layers.0.mlp");
    /// let quant = checkpoint.quant_config().strict();
    /// for name in ["up_proj", "down_proj"] {
    ///     QuantLinear::load(64, 64, &quant, vb.pp(name))?;
    /// }
    /// assert_eq!(quant.unread(&vb), ["model.layers.0.mlp.gate_proj.weight"]);
    /// assert!(quant.check_all_read(&vb).is_err());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn strict(&self) -> Self {
        Self { read_log: Some(Arc::new(ReadLog::strict())), ..self.clone() }
    }

    pub(crate) fn is_strict(&self) -> bool {
        self.read_log.as_ref().is_some_and(|log| log.is_strict)
    }

    /// A fault that many layers share would fill the log, so later warnings go to the debug level.
    pub(crate) fn warn(&self, message: fmt::Arguments<'_>) {
        const MOST: usize = 16;
        match self.warnings.fetch_add(1, Ordering::Relaxed) {
            0..MOST => tracing::warn!("{message}"),
            MOST => tracing::warn!(
                "{message}; further warnings about this checkpoint are at debug level"
            ),
            _ => tracing::debug!("{message}"),
        }
    }
}

/// `None` if there is no config at all.
pub(super) fn find_scheme(checkpoint: &Path) -> Result<Option<Scheme>> {
    let Some(dir) = config_dir(checkpoint) else { return Ok(None) };
    type Locate = fn(&Value) -> Option<&Value>;
    let places: [(&str, Locate); 3] = [
        ("config.json", |config| {
            let text = config.field("text_config").unwrap_or(config);
            let places = [
                (config, "quantization_config"),
                (text, "quantization_config"),
                (config, "compression_config"),
            ];
            let is_filled =
                |value: &&Value| value.as_object().is_none_or(|fields| !fields.is_empty());
            places.into_iter().find_map(|(parent, key)| parent.field(key).filter(is_filled))
        }),
        ("hf_quant_config.json", |config| Some(config)),
        ("params.json", |params| {
            params.field("quantization").or(params.field("quantization_config"))
        }),
    ];
    let mut has_config = false;
    for (file, locate) in places {
        let path = dir.join(file);
        if is_listed(&path) {
            has_config = true;
            let file = read_json(&path)?;
            if let Some(config) = locate(&file) {
                // DeepSeek-V4 has this key outside its quantization config.
                let outside = json!({"expert_dtype": file["expert_dtype"]});
                return dialect::parse(&with_defaults(config.clone(), outside))
                    .map(Some)
                    .map_err(|error| about(path.display(), error));
            }
        }
    }
    Ok(has_config.then(Scheme::default))
}

impl<'de> Deserialize<'de> for QuantConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let scheme =
            dialect::parse(&Value::deserialize(deserializer)?).map_err(serde::de::Error::custom)?;
        Ok(Self { scheme: Arc::new(scheme), ..Self::default() })
    }
}

impl fmt::Debug for QuantConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules: Vec<_> =
            self.scheme.rules.iter().map(|rule| (rule.weights, rule.input)).collect();
        f.debug_struct("QuantConfig")
            .field("rules", &rules)
            .field("quantize_on_load", &self.on_load)
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}
