//! Biases that a config declares. Our layers use every stored bias, and transformers only the
//! declared ones, so a checkpoint in which the two differ is refused.

use crate::checkpoint::Fields;
use candle_core::{Result, bail};
use candle_nn::VarBuilder;
use serde_json::Value;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Bias {
    /// This layer has none in its family.
    Never,
    /// This layer has one in its family.
    Always,
    /// The config key that decides, and what it says.
    ByKey(&'static str, bool),
}

impl Bias {
    pub(crate) fn by_key(config: &Value, key: &'static str) -> Result<Self> {
        Ok(Self::ByKey(key, config.flag(key)?))
    }

    /// `vb` is at a linear layer.
    pub(crate) fn check(self, vb: &VarBuilder) -> Result<()> {
        let layer = vb.prefix();
        match (self, vb.contains_tensor("bias")) {
            (Self::ByKey(key, true), false) => {
                bail!("{layer}.bias is missing; `{key}` asks for it")
            }
            (Self::ByKey(key, false), true) => bail!("{layer}.bias is stored, but `{key}` is off"),
            (Self::Never, true) => {
                bail!("{layer}.bias is stored; expected none in this model type")
            }
            (Self::Always, false) => {
                bail!("{layer}.bias is missing; expected one in this model type")
            }
            (Self::ByKey(_, true) | Self::Always, true)
            | (Self::ByKey(_, false) | Self::Never, false) => Ok(()),
        }
    }
}
