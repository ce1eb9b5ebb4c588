//! What all tests share: devices, kernel variants, seeded inputs and comparisons on the CPU.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Shape, Tensor};
use candle_fp8::{Format, ops};
use float8::F8E4M3;
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestRunner};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

/// Makes `fn body(&Device) -> anyhow::Result<()>` the tests `body::cpu` and `body::cuda`.
/// Attributes before the name, such as `#[ignore = "why"]`, go on both.
macro_rules! on_every_device {
    ($($(#[$attribute:meta])* $body:ident),+ $(,)?) => {$(
        mod $body {
            #[test]
            $(#[$attribute])*
            fn cpu() -> anyhow::Result<()> {
                super::$body(&candle_core::Device::Cpu)
            }

            #[cfg(feature = "cuda")]
            #[test]
            $(#[$attribute])*
            fn cuda() -> anyhow::Result<()> {
                super::$body(&$crate::support::gpu()?)
            }
        }
    )+};
}

/// A device for this test alone. Later tests reuse it, since dropping a device waits for the whole GPU,
/// and so interrupts the graphs that other tests are recording.
#[cfg(feature = "cuda")]
pub fn gpu() -> Result<Device> {
    use std::cell::RefCell;
    use std::sync::Mutex;

    static IDLE: Mutex<Vec<Device>> = Mutex::new(Vec::new());
    struct Lent(Vec<Device>);
    impl Drop for Lent {
        fn drop(&mut self) {
            for device in self.0.iter().flat_map(Device::as_cuda_device) {
                let stream = device.cuda_stream();
                // cudarc keeps the error of a failed free, which a test may provoke, for its next caller.
                let _ = stream.context().check_err();
                // The CUDA driver can hang on a thread that ends with work queued.
                let _ = stream.synchronize();
            }
            IDLE.lock().unwrap().append(&mut self.0);
        }
    }
    thread_local!(static LENT: RefCell<Lent> = const { RefCell::new(Lent(Vec::new())) });

    // One at a time, since the first device also loads and starts the CUDA libraries.
    let mut idle = IDLE.lock().unwrap();
    let device = idle.pop().map_or_else(|| Device::new_cuda(0), Ok)?;
    drop(idle);
    device.as_cuda_device()?.cuda_stream().context().bind_to_thread()?;
    LENT.with_borrow_mut(|lent| lent.0.push(device.clone()));
    Ok(device)
}

pub const DTYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// The six named formats.
pub const FORMATS: [Format; 6] = [
    Format::Fp8Tensor,
    Format::Fp8Channel,
    Format::FP8_BLOCK,
    Format::Mxfp8,
    Format::Nvfp4,
    Format::Mxfp4,
];

/// Runs `body` under every kernel variant of `device`, and reports all that fail. A variant is
/// forced on the calling thread only, and may decide the packing: build layers inside `body`.
pub fn for_each_kernel(device: &Device, mut body: impl FnMut() -> Result<()>) -> Result<()> {
    for_each_named_kernel(device, |_| body())
}

/// [`for_each_kernel`] for a `body` that takes the variant's name.
pub fn for_each_named_kernel(
    device: &Device,
    mut body: impl FnMut(&str) -> Result<()>,
) -> Result<()> {
    let mut cases = Cases::default();
    for name in ops::kernel_variants(device)? {
        cases.check(format!("kernel {name}"), || ops::with_kernel(name, || body(name)));
    }
    cases.finish()
}

/// Whether `auto` may round both operands to 8-bit integers, if it is allowed the error of FP8.
pub fn may_multiply_in_i8(kernel: &str, tokens: usize, (rows, cols): (usize, usize)) -> bool {
    (kernel.starts_with("avx") || ["amx", "neon-dotprod"].contains(&kernel))
        && tokens > 8
        && rows.min(cols) >= 128
        && rows * cols >= 1 << 17
}

/// Runs a table of cases to its end, so that one run shows every failure.
#[derive(Default)]
#[must_use = "`finish` reports the failures"]
pub struct Cases {
    count: usize,
    failures: Vec<String>,
}

impl Cases {
    pub fn check(&mut self, label: impl ToString, case: impl FnOnce() -> Result<()>) {
        self.count += 1;
        if let Err(error) = case() {
            self.failures.push(format!("{}: {error:#}", label.to_string()));
        }
    }

    pub fn finish(self) -> Result<()> {
        let Self { count, failures } = self;
        ensure!(count > 0, "the table has no cases");
        ensure!(
            failures.is_empty(),
            "{} of {count} failed:\n{}",
            failures.len(),
            failures.join("\n")
        );
        Ok(())
    }
}

/// Runs `check` on seeded random cases, and shrinks one that fails.
pub fn for_all<S: Strategy>(strategy: S, check: impl Fn(S::Value) -> Result<()>) -> Result<()> {
    let config = Config {
        cases: 96,
        rng_seed: RngSeed::Fixed(8),
        max_shrink_iters: 64,
        failure_persistence: None,
        ..Config::default()
    };
    let fail = |error| TestCaseError::fail(format!("{error:#}"));
    TestRunner::new(config)
        .run(&strategy, |case| check(case).map_err(fail))
        .map_err(|e| anyhow::anyhow!("{e}"))
}

/// Standard normal F32 values on the CPU.
pub fn randn(shape: impl Into<Shape>, seed: u64) -> Result<Tensor> {
    let (shape, mut rng) = (shape.into(), SmallRng::seed_from_u64(seed));
    let values: Vec<f32> = (0..shape.elem_count()).map(|_| rng.sample(StandardNormal)).collect();
    Ok(Tensor::from_vec(values, shape, &Device::Cpu)?)
}

/// The matrix `x` on `device` as views of other buffers: with a start offset that breaks any
/// alignment, with gaps between its rows, and transposed.
pub fn views(x: &Tensor, device: &Device) -> Result<[(&'static str, Tensor); 3]> {
    let (rows, cols) = x.dims2()?;
    let shifted = x.flatten_all()?.pad_with_same(0, 1, 0)?.to_device(device)?;
    Ok([
        ("offset", shifted.narrow(0, 1, rows * cols)?.reshape((rows, cols))?),
        (
            "narrowed",
            x.pad_with_zeros(1, 3, 2)?.contiguous()?.to_device(device)?.narrow(1, 3, cols)?,
        ),
        ("transposed", x.t()?.contiguous()?.to_device(device)?.t()?),
    ])
}

/// The elements of a tensor on any device, in row-major order.
pub fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?)
}

/// The bytes of a `U8` or `F8E4M3` tensor on any device.
pub fn bytes(tensor: &Tensor) -> Result<Vec<u8>> {
    let flat = tensor.to_device(&Device::Cpu)?.flatten_all()?;
    Ok(match flat.dtype() {
        DType::F8E4M3 => flat.to_vec1::<F8E4M3>()?.iter().map(F8E4M3::to_bits).collect(),
        _ => flat.to_vec1()?,
    })
}

/// A `U8` or `F8E4M3` tensor on the CPU that holds these bytes.
pub fn from_bytes(bytes: &[u8], dtype: DType, dims: &[usize]) -> Result<Tensor> {
    Ok(Tensor::from_raw_buffer(bytes, dtype, dims, &Device::Cpu)?)
}

/// `|found - expected| / |expected|` in the L2 norm; NaN if either holds a NaN.
pub fn relative_error(found: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(found.len(), expected.len());
    let distance: f64 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    let norm: f64 = expected.iter().map(|value| value * value).sum();
    if distance == 0. { 0. } else { (distance / norm).sqrt() }
}

/// Equal shapes, and a relative L2 error under `bound`.
pub fn ensure_close(found: &Tensor, expected: &Tensor, bound: f64) -> Result<()> {
    ensure!(found.dims() == expected.dims(), "shape {:?}, not {:?}", found.dims(), expected.dims());
    let error = relative_error(&values(found)?, &values(expected)?);
    ensure!(error < bound, "relative error {error:.3e}, not under {bound:.1e}");
    Ok(())
}

/// `result` is an error whose message holds all of `words`.
pub fn ensure_refused<T>(result: candle_core::Result<T>, words: &[&str]) -> Result<()> {
    let message =
        result.err().with_context(|| format!("no error; expected {words:?}"))?.to_string();
    ensure!(words.iter().all(|word| message.contains(word)), "`{message}` lacks one of {words:?}");
    Ok(())
}

/// The budget that `offload` asks for when it refuses to have none.
#[cfg(feature = "cuda")]
pub fn least_budget(offload: &candle_fp8::Offload) -> Result<usize> {
    let message = offload.set_budget(0).err().context("no bytes are enough")?.to_string();
    let number = message.split_once("at least ").and_then(|(_, rest)| rest.split(',').next());
    Ok(number.with_context(|| message.clone())?.parse()?)
}
