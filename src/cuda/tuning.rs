//! Overrides of the rules that pick kernels, for tests and benchmarks: a variant's name spells them out.

use super::chip::{Chip, SPLITS};
use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, Result, bail};

/// Between them these reach every kernel and every way of feeding one.
const HOPPER_VARIANTS: [&str; 12] = [
    "default",
    "mma",
    "tokens=8,panels=1,split=1",
    "tokens=8,panels=2,split=8",
    "tokens=16,panels=1,split=3,tma=0",
    "tokens=16,panels=2,split=1",
    "tokens=32,panels=1,split=2",
    "tokens=32,panels=2,split=2",
    "tokens=64,split=3,tma=0",
    "tokens=128,panels=2,split=4,stage=1",
    "tokens=128,panels=4,pair=1,sort=1,stage=1",
    "tokens=128,panels=4,tma=0",
];

pub(crate) fn kernel_names(device: &CudaDevice) -> Result<Vec<&'static str>> {
    let stream = device.cuda_stream();
    stream.context().bind_to_thread().w()?;
    Ok(if Chip::of(stream.context())?.has_wgmma { HOPPER_VARIANTS.to_vec() } else { vec!["mma"] })
}

/// Each setting holds wherever a kernel exists for it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tuning {
    /// `mma`: the portable product.
    pub portable: bool,
    /// `tokens=8|16|32|64|128`: tokens in a tile.
    pub tokens: Option<usize>,
    /// `panels=1|2|4`, or `strips=`: panels of 64 weight rows in a tile.
    pub panels: Option<usize>,
    /// `split=1|2|3|4|8`: blocks that share the K axis of a tile.
    pub split: Option<usize>,
    /// `pair=0|1`: two blocks share each load of weights.
    pub paired: Option<bool>,
    /// `tma=0|1`: tokens that need no gathering come by TMA.
    pub tma: Option<bool>,
    /// `pdl=0|1`: programmatic dependent launch.
    pub dependent: Option<bool>,
    /// `sort=0|1`: FP8 tokens are copied into the order of their experts, not gathered.
    pub sort: Option<bool>,
    /// `prepare=0|1`: the FP8 product stores through shared memory.
    pub staged: Option<bool>,
    /// `lanes=1|32`: lanes of a warp that report a stage of the ring as read.
    pub lanes: Option<usize>,
}

impl Tuning {
    pub fn current() -> Result<Self> {
        let mut tuning = Self::default();
        for setting in crate::variant::all_forced().flat_map(|name| name.split(',')) {
            // A name without a value may be one of the CPU's.
            let Some((key, value)) = setting.split_once('=') else {
                tuning.portable |= setting == "mma";
                continue;
            };
            match (key, value.parse()) {
                ("tokens", Ok(tokens @ (8 | 16 | 32 | 64 | 128))) => tuning.tokens = Some(tokens),
                ("panels" | "strips", Ok(panels @ (1 | 2 | 4))) => tuning.panels = Some(panels),
                ("split", Ok(split)) if split == 1 || SPLITS.contains(&split) => {
                    tuning.split = Some(split);
                }
                ("pair", Ok(flag @ 0..=1)) => tuning.paired = Some(flag == 1),
                ("tma", Ok(flag @ 0..=1)) => tuning.tma = Some(flag == 1),
                ("pdl", Ok(flag @ 0..=1)) => tuning.dependent = Some(flag == 1),
                ("sort", Ok(flag @ 0..=1)) => tuning.sort = Some(flag == 1),
                ("stage", Ok(flag @ 0..=1)) => tuning.staged = Some(flag == 1),
                ("lanes", Ok(lanes @ (1 | 32))) => tuning.lanes = Some(lanes),
                _ => bail!("unknown kernel setting `{setting}`; see docs/cuda.md"),
            }
        }
        Ok(tuning)
    }
}
