//! Rotary position embeddings.

use crate::format::limits::MAX_HEAD_WIDTH;
use crate::format::{QueryGrowth, Rotation};
use crate::ops::check;
use candle_core::{Device, Result, Tensor, bail};
use std::sync::Arc;

/// Rotary position embeddings (RoPE). With `n` frequencies, the first `2 n` channels of a head are
/// rotated in pairs, and the others are left alone. Angles are F32, and there is no table, so a long
/// context costs no memory.
#[derive(Clone, Debug)]
pub struct Rope {
    pub(super) rotation: Arc<Rotation>,
    /// The rotation's, on the device.
    pub(super) frequencies: Tensor,
}

impl Rope {
    /// Channel `i` and channel `i + n` turn by `frequencies[i]` radians a position, as in Llama.
    pub fn new(frequencies: &[f32], device: &Device) -> Result<Self> {
        if !(1..=MAX_HEAD_WIDTH / 2).contains(&frequencies.len())
            || !frequencies.iter().all(|f| f.is_finite())
        {
            bail!(
                "RoPE has {} frequencies; expected 1 to {} finite numbers",
                frequencies.len(),
                MAX_HEAD_WIDTH / 2
            )
        }
        let rotation = Rotation {
            frequencies: frequencies.into(),
            amplitude: 1.,
            interleaved: false,
            growth: None,
        };
        let frequencies =
            check::constant_vector("the frequencies", &Tensor::new(frequencies, device)?)?;
        Ok(Self { rotation: Arc::new(rotation), frequencies })
    }

    /// Pairs channel `2 i` with channel `2 i + 1`, as in DeepSeek.
    pub fn with_interleaved(mut self, interleaved: bool) -> Self {
        Arc::make_mut(&mut self.rotation).interleaved = interleaved;
        self
    }

    /// Multiplies the rotated channels, as YaRN's attention factor does.
    pub fn with_amplitude(mut self, amplitude: f32) -> Self {
        Arc::make_mut(&mut self.rotation).amplitude = amplitude;
        self
    }

    /// Multiplies all channels of the queries by `1 + beta * ln(1 + floor(position / period))`, as
    /// Ministral 3 and Mistral 4 do. A period of 0 turns that off.
    pub fn with_query_growth(mut self, beta: f32, period: usize) -> Self {
        Arc::make_mut(&mut self.rotation).growth =
            (period > 0).then_some(QueryGrowth { beta, period });
        self
    }

    /// The channels that are rotated.
    pub(super) fn width(&self) -> usize {
        2 * self.rotation.frequencies.len()
    }
}
