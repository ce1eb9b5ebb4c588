//! One compact decoder for the families that `docs/support.md` lists, such as Llama, Mixtral,
//! DeepSeek, Qwen, gpt-oss, Gemma 4 and Nemotron 3.
//!
//! It runs a checkpoint end to end, and is a [`Model`](crate::Model) like any other, made of
//! this crate's public API. A [`Sequence`] is the
//! simple way to use it, and [`Decoder::step`] takes several sequences at once.
//!
//! ```
//! use candle_core::{DType, Device};
//! use candle_fp8::Checkpoint;
//! use candle_fp8::models::{Decoder, DecoderConfig};
//!
//! let dir = "tests/data/deepseek_v3-fp8-block";
//! // SAFETY: nothing changes the files while they are mapped.
//! let checkpoint = unsafe { Checkpoint::open(dir)? };
//! let vb = checkpoint.var_builder(DType::F32, &Device::Cpu);
//! let model = Decoder::load(&DecoderConfig::from_dir(dir)?, &checkpoint.quant_config(), vb)?;
//!
//! let mut sequence = model.sequence()?;
//! let next = sequence.forward_last(&[1, 2, 3])?.argmax(0)?.to_scalar::<u32>()?;
//! assert_eq!(sequence.forward(&[next])?.dims(), [1, model.config().vocab_size()]);
//! # Ok::<(), candle_core::Error>(())
//! ```

mod architecture;
mod branch;
mod config;
mod decoder;
mod family;
mod layer_inputs;
mod loader;
mod memory;
mod mixer;
mod prefixes;
mod residual;
mod sequence;
mod transformer;

pub use config::DecoderConfig;
pub use decoder::Decoder;
pub(crate) use family::ModelConfig;
pub use memory::DecoderSize;
pub use sequence::Sequence;
