//! Number formats and the rules that go with them: numbers only, no tensors.

mod activation;
pub(crate) mod element;
mod fp8_rows;
mod input;
pub(crate) mod limits;
mod merged;
mod offload;
mod paging;
mod recipe;
mod rope;
mod routing;
mod sampling;
mod scale;
mod scale_search;
mod scan;
mod swizzle;

pub use activation::MlpActivation;
pub(crate) use activation::{Function, FusedActivation};
pub(crate) use fp8_rows::Fp8Rows;
pub(crate) use input::{ErrorAllowance, InputRounding};
pub(crate) use merged::merged_layers;
pub use offload::OffloadUsage;
pub use paging::{BatchEntry, KvShape, LatentSizes};
pub(crate) use paging::{PAGE_TOKENS, Side, first_visible_page, is_decoding};
pub(crate) use recipe::magnitude_bits;
pub use recipe::{Recipe, ScaleRounding};
pub(crate) use rope::{QueryGrowth, Rotation};
pub(crate) use routing::Dispatch;
pub use routing::{Routing, Scoring};
pub(crate) use sampling::{Choice, Draw, Logprob, MAX_LIKELIEST, NEGLIGIBLE_SCORE, NO_TOKEN};
pub use sampling::{Sampled, Sampling};
pub(crate) use scale::{BlockScale, GlobalScale};
pub use scan::ScanHeads;
pub(crate) use scan::{L2_NORM_EPS, ScanRule, ZERO_STATE};
pub use swizzle::ScaleLayout;
pub(crate) use swizzle::{swizzled_index, swizzled_shape};

use candle_core::{DType, Error, Result, bail};
use element::Element;
use std::fmt;
use std::str::FromStr;

/// How a tensor is quantized: the type of its elements, and which of them share a scale.
///
/// Blocks tile the last two axes. The last block on either axis may be short.
///
/// ```
/// use candle_fp8::Format;
///
/// assert_eq!("fp8-block".parse::<Format>()?, Format::Fp8Block { rows: 128, cols: 128 });
/// assert_eq!("fp8-block-1x64".parse::<Format>()?, Format::Fp8Block { rows: 1, cols: 64 });
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// E4M3 with one F32 scale for the tensor, or one for each matrix of a stack.
    Fp8Tensor,
    /// E4M3 with one F32 scale a row: an output channel of a weight, a token of an activation.
    Fp8Channel,
    /// E4M3 with one F32 scale a block. Blocks of one row are the "groups" of activations.
    Fp8Block {
        /// Rows in a block.
        rows: usize,
        /// Columns in a block.
        cols: usize,
    },
    /// E4M3 with one E8M0 scale for 32 columns.
    Mxfp8,
    /// E2M1 with one E4M3 scale for 16 columns, and an F32 global scale.
    Nvfp4,
    /// E2M1 with one E8M0 scale for 32 columns.
    Mxfp4,
}

/// The number type of a format's block scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScaleType {
    F32,
    E8M0,
    E4M3,
}

impl ScaleType {
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::E8M0 => DType::U8,
            Self::E4M3 => DType::F8E4M3,
        }
    }
}

impl Format {
    /// E4M3 in DeepSeek's blocks of 128 x 128, the size that the kernels are tuned for.
    pub const FP8_BLOCK: Self = Self::Fp8Block { rows: 128, cols: 128 };

    const NAMED: [(&str, Self); 6] = [
        ("fp8-tensor", Self::Fp8Tensor),
        ("fp8-channel", Self::Fp8Channel),
        ("fp8-block", Self::FP8_BLOCK),
        ("mxfp8", Self::Mxfp8),
        ("nvfp4", Self::Nvfp4),
        ("mxfp4", Self::Mxfp4),
    ];

    /// The shape of the scales of a tensor whose shape, in elements, is `dims`.
    ///
    /// Leading axes are kept, and each matrix is padded on its own. [`Format::Fp8Tensor`] gives
    /// `[]`; it also takes one scale for each matrix, shaped as the leading axes.
    pub fn scale_shape(self, dims: &[usize], layout: ScaleLayout) -> Result<Vec<usize>> {
        self.validate()?;
        let [leading @ .., rows, cols] = dims else {
            bail!("{self} needs a tensor of two or more axes, got shape {dims:?}")
        };
        let grid = self.scale_grid(*rows, *cols);
        let (rows, cols) = match layout {
            ScaleLayout::RowMajor if self == Self::Fp8Tensor => return Ok(Vec::new()),
            ScaleLayout::RowMajor => grid,
            ScaleLayout::Swizzled128x4 if self.scale_type() == ScaleType::F32 => {
                bail!("{self} has no swizzled scale layout; mxfp8, nvfp4 and mxfp4 have")
            }
            ScaleLayout::Swizzled128x4 => swizzled_shape(grid.0, grid.1)?,
        };
        Ok([leading, &[rows, cols]].concat())
    }

    pub(crate) fn validate(self) -> Result<()> {
        match self {
            Self::Fp8Block { rows, cols } if rows == 0 || cols == 0 => {
                bail!("a block of {rows} x {cols} is empty; expected sizes of 1 or more")
            }
            _ => Ok(()),
        }
    }

    pub(crate) const fn element(self) -> Element {
        match self {
            Self::Nvfp4 | Self::Mxfp4 => Element::E2M1,
            Self::Fp8Tensor | Self::Fp8Channel | Self::Fp8Block { .. } | Self::Mxfp8 => {
                Element::E4M3
            }
        }
    }

    pub(crate) fn scale_type(self) -> ScaleType {
        match self {
            Self::Mxfp8 | Self::Mxfp4 => ScaleType::E8M0,
            Self::Nvfp4 => ScaleType::E4M3,
            Self::Fp8Tensor | Self::Fp8Channel | Self::Fp8Block { .. } => ScaleType::F32,
        }
    }

    /// Whether one number scales a whole matrix, so that it can be calibrated or given.
    pub(crate) fn has_tensor_scale(self) -> bool {
        matches!(self, Self::Fp8Tensor | Self::Nvfp4)
    }

    /// Rows and columns that share a scale; `usize::MAX` stands for the whole axis.
    pub(crate) fn block(self) -> (usize, usize) {
        match self {
            Self::Fp8Tensor => (usize::MAX, usize::MAX),
            Self::Fp8Channel => (1, usize::MAX),
            Self::Fp8Block { rows, cols } => (rows, cols),
            Self::Mxfp8 | Self::Mxfp4 => (1, 32),
            Self::Nvfp4 => (1, 16),
        }
    }

    /// Rows and columns of the scales of one matrix.
    pub(crate) fn scale_grid(self, rows: usize, cols: usize) -> (usize, usize) {
        let (block_rows, block_cols) = self.block();
        (rows.div_ceil(block_rows), cols.div_ceil(block_cols))
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Self::NAMED.iter().find(|(_, format)| format == self) {
            Some((name, _)) => f.pad(name),
            None => f.pad(&format!("fp8-block-{}x{}", self.block().0, self.block().1)),
        }
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.to_ascii_lowercase();
        let sized_block = || {
            let (rows, cols) = name.strip_prefix("fp8-block-")?.split_once('x')?;
            Some(Self::Fp8Block { rows: rows.parse().ok()?, cols: cols.parse().ok()? })
        };
        let named = Self::NAMED.iter().find(|(known, _)| *known == name);
        let Some(format) = named.map(|(_, format)| *format).or_else(sized_block) else {
            let names = Self::NAMED.map(|(name, _)| name).join(", ");
            bail!("unknown format `{text}`; expected one of {names} or fp8-block-ROWSxCOLS")
        };
        format.validate()?;
        Ok(format)
    }
}
