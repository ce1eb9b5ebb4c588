//! Overrides the choice of kernel, so that one machine can test every variant that it can run.

use candle_core::{Result, bail};
use std::cell::Cell;
use std::sync::LazyLock;

static FROM_ENVIRONMENT: LazyLock<Option<String>> =
    LazyLock::new(|| std::env::var("CANDLE_FP8_KERNEL").ok().filter(|name| !name.is_empty()));

thread_local! {
    static ON_THIS_THREAD: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// CPU kernels that some machines lack. There the best one runs, so that one setting suits all.
const CPU_KERNELS: [&str; 8] = [
    "amx",
    "avx512",
    "avx512-subnormal",
    "avx512bw",
    "avx2",
    "avx2-subnormal",
    "neon-dotprod",
    "neon",
];

/// This thread's comma-separated settings, and then the environment's.
fn settings() -> impl Iterator<Item = &'static str> {
    let lists = ON_THIS_THREAD.get().into_iter().chain(FROM_ENVIRONMENT.as_deref());
    lists.flat_map(|list| list.split(',')).map(str::trim).filter(|setting| !setting.is_empty())
}

fn is_for_cuda(setting: &str) -> bool {
    setting == "mma" || setting.contains('=')
}

/// The name of the CPU kernel that the caller asked for.
pub(crate) fn forced() -> Option<&'static str> {
    settings().find(|setting| !is_for_cuda(setting))
}

/// Refuses a setting that neither backend knows, whichever is in use.
pub(crate) fn check(cpu_kernels: impl Fn() -> Vec<&'static str>) -> Result<()> {
    let is_known =
        |name| name == "default" || CPU_KERNELS.contains(&name) || cpu_kernels().contains(&name);
    if let Some(name) = settings().find(|&setting| !is_for_cuda(setting) && !is_known(setting)) {
        bail!(
            "unknown kernel `{name}` in CANDLE_FP8_KERNEL; expected one of {:?}, or a setting of docs/cuda.md",
            cpu_kernels()
        )
    }
    Tuning::current().map(drop)
}

/// The settings of the CUDA kernels. Each holds wherever a kernel exists for it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub(crate) struct Tuning {
    /// `mma`: the portable product.
    pub portable: bool,
    /// `chip=80|86|89|120`: the GPU stands in for a chip of this compute capability.
    pub chip: Option<usize>,
    /// `latency=0|1`: GEMMs end as soon as they can, which suits a model: there they follow small
    /// kernels such as norms. With 0 they leave room for the next GEMM to start beside them.
    pub low_latency: bool,
    /// `gemv=0|1`: the kernel for a few tokens.
    pub gemv: Option<bool>,
    /// `matvec=0|1`: the kernels for one token.
    pub matvec: Option<bool>,
    /// `fuse=0|1`: in a graph, a kernel does the work of a small one before it.
    pub fuse: Option<bool>,
    /// `tokens=8|16|32|64|128`: tokens in a tile.
    pub tokens: Option<usize>,
    /// `width=64|128|160|192|256`: weight rows in a tile.
    pub width: Option<usize>,
    /// `split=1|2|3|4|8`: blocks that share the K axis of a tile.
    pub split: Option<usize>,
    /// `stream=0|1`: stream-K divides the tiles of the last wave.
    pub stream_k: Option<bool>,
    /// `fp8=0|1`: tokens go to the FP8 tensor cores, where that is allowed.
    pub fp8: Option<bool>,
    /// `fold=0|1`: weights with byte scales are folded into E4M3, where that is allowed.
    pub fold: Option<bool>,
    /// `pair=0|1`: two blocks share each load of weights.
    pub paired: Option<bool>,
    /// `tma=0|1`: tokens that need no gathering come by TMA.
    pub tma: Option<bool>,
    /// `pdl=0|1`: programmatic dependent launch.
    pub dependent: Option<bool>,
    /// `sort=0|1`: FP8 tokens are copied into the order of their experts, not gathered.
    pub sort: Option<bool>,
    /// `stage=0|1`: the FP8 product stores through shared memory.
    pub staged: Option<bool>,
    /// `graph=0|1`: steps and `Graph`s are replayed from CUDA graphs.
    pub graph: Option<bool>,
    /// `expand=0|1`: on either device, latent attention makes each head's keys for a prompt.
    pub expand: Option<bool>,
    /// `lanes=1|32`: lanes of a warp that report a stage of the ring as read.
    pub lanes: Option<usize>,
}

impl Tuning {
    pub(crate) fn current() -> Result<Self> {
        let mut tuning = Self { low_latency: true, ..Self::default() };
        for setting in settings() {
            // A name without a value may be one of the CPU's.
            let Some((key, value)) = setting.split_once('=') else {
                tuning.portable |= setting == "mma";
                continue;
            };
            match (key, value.parse()) {
                ("chip", Ok(chip @ (80 | 86 | 89 | 120))) => tuning.chip = Some(chip),
                ("tokens", Ok(tokens @ (8 | 16 | 32 | 64 | 128))) => tuning.tokens = Some(tokens),
                ("width", Ok(width @ (64 | 128 | 160 | 192 | 256))) => tuning.width = Some(width),
                ("split", Ok(split @ (1..=4 | 8))) => tuning.split = Some(split),
                ("stream", Ok(flag @ 0..=1)) => tuning.stream_k = Some(flag == 1),
                ("fp8", Ok(flag @ 0..=1)) => tuning.fp8 = Some(flag == 1),
                ("fold", Ok(flag @ 0..=1)) => tuning.fold = Some(flag == 1),
                ("gemv", Ok(flag @ 0..=1)) => tuning.gemv = Some(flag == 1),
                ("matvec", Ok(flag @ 0..=1)) => tuning.matvec = Some(flag == 1),
                ("fuse", Ok(flag @ 0..=1)) => tuning.fuse = Some(flag == 1),
                ("latency", Ok(flag @ 0..=1)) => tuning.low_latency = flag == 1,
                ("pair", Ok(flag @ 0..=1)) => tuning.paired = Some(flag == 1),
                ("tma", Ok(flag @ 0..=1)) => tuning.tma = Some(flag == 1),
                ("pdl", Ok(flag @ 0..=1)) => tuning.dependent = Some(flag == 1),
                ("sort", Ok(flag @ 0..=1)) => tuning.sort = Some(flag == 1),
                ("stage", Ok(flag @ 0..=1)) => tuning.staged = Some(flag == 1),
                ("graph", Ok(flag @ 0..=1)) => tuning.graph = Some(flag == 1),
                ("expand", Ok(flag @ 0..=1)) => tuning.expand = Some(flag == 1),
                ("lanes", Ok(lanes @ (1 | 32))) => tuning.lanes = Some(lanes),
                _ => bail!(
                    "unknown kernel setting `{setting}` in CANDLE_FP8_KERNEL; see docs/cuda.md"
                ),
            }
        }
        Ok(tuning)
    }
}

/// Runs `body` with the kernel variant `name` on this thread, wherever that variant applies.
///
/// This is for tests and benchmarks. `name` is a comma-separated list of the settings in
/// `docs/cuda.md` and `docs/cpu.md`, as in `CANDLE_FP8_KERNEL`, and an unknown one makes the layers
/// return an error. A variant may decide how weights are packed, so build the layers inside `body`.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// use candle_fp8::{Format, ops};
///
/// let x = Tensor::ones((4, 128), DType::F32, &Device::Cpu)?;
/// for name in ops::kernel_variants(&Device::Cpu)? {
///     ops::with_kernel(name, || ops::quantize(&x, Format::Mxfp8))?;
/// }
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn with_kernel<T>(name: &'static str, body: impl FnOnce() -> T) -> T {
    struct Restore(Option<&'static str>);
    impl Drop for Restore {
        fn drop(&mut self) {
            ON_THIS_THREAD.set(self.0);
        }
    }
    let _restore = Restore(ON_THIS_THREAD.replace(Some(name)));
    body()
}
