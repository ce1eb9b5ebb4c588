use super::{bound, dot, ensure_within, random, rms_norm};
use crate::support::{Cases, DTYPES, ensure_refused, randn, values, views};
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_fp8::KvShape;
use candle_fp8::ops::{self, Batch, BatchEntry, KvPages, Qkv, RmsNorm, Rope};

on_every_device!(
    norms_match_their_twin,
    norms_hold_where_squares_leave_the_range,
    head_products_match_their_twin,
    bad_arguments_are_refused
);

const EPS: f64 = 1e-2;

fn norms_match_their_twin(device: &Device) -> Result<()> {
    let check = |dtype, cols: usize| {
        let (x, x_values) = random((3, cols), 1, dtype, &Device::Cpu)?;
        let (residual, residual_values) = random((3, cols), 2, dtype, device)?;
        let (weight, weights) = random(cols, 3, dtype, device)?;
        let norm = RmsNorm::new(&weight, EPS)?.with_branch_scale(0.25);
        let twin = |rows: &[f64]| {
            rows.chunks(cols).flat_map(|row| rms_norm(row, &weights, EPS)).collect::<Vec<_>>()
        };
        let sums: Vec<_> =
            x_values.iter().zip(&residual_values).map(|(x, residual)| residual + x / 4.).collect();
        for (name, x) in views(&x, device)?.into_iter().chain([("whole", x.to_device(device)?)]) {
            ensure_within(&values(&norm.forward(&x)?)?, &twin(&x_values), bound(dtype))
                .context(name)?;
            let (normed, sum) = norm.forward_residual(&x, &residual)?;
            ensure_within(&values(&sum)?, &sums, bound(dtype)).context(name)?;
            ensure_within(&values(&normed)?, &twin(&sums), bound(dtype)).context(name)?;
        }
        let stack = x.to_device(device)?.reshape((3, 1, cols))?;
        ensure!(norm.forward(&stack)?.dims() == [3, 1, cols]);
        ensure!(norm.forward(&stack.narrow(0, 0, 0)?)?.dims() == [0, 1, cols]);
        Ok(())
    };
    let mut cases = Cases::default();
    for dtype in DTYPES {
        for cols in [7, 256, 2880, 8193, 20_000] {
            cases.check(format!("{dtype:?} {cols}"), || check(dtype, cols));
        }
    }
    cases.finish()
}

/// Both the layer, and the norm of each head on its way through RoPE.
fn norms_hold_where_squares_leave_the_range(device: &Device) -> Result<()> {
    const SIZES: [f64; 7] = [1e18, 1., 3e19, 5e37, 1e-20, 1e-25, 1e-36];
    let check = |dtype, cols: usize, eps| {
        let sizes = Tensor::new(&SIZES, &Device::Cpu)?.to_dtype(DType::F32)?.unsqueeze(1)?;
        let x = randn((SIZES.len(), cols), 1)?.broadcast_mul(&sizes)?.to_dtype(dtype)?;
        let (x_values, x) = (values(&x)?, x.to_device(device)?);
        let (weight, weights) = random(cols, 2, dtype, device)?;
        let norm = RmsNorm::new(&weight, eps)?;
        let mut results = vec![norm.forward(&x)?, norm.forward_residual(&x, &x.zeros_like()?)?.0];
        if cols <= 128 {
            let (heads, kv) = (x.unsqueeze(0)?, x.narrow(0, 0, 1)?.unsqueeze(0)?);
            let pages = KvPages::new(KvShape::new(1, cols, cols), 1, dtype, device)?;
            // At position 0 nothing turns.
            let batch = Batch::new(vec![BatchEntry::new([0], 0, 1)], device)?;
            let input = Qkv::new(&heads, &kv, &kv).with_norms(Some(&norm), Some(&norm));
            let rope = Rope::new(&[1.], device)?;
            results.push(ops::rope_and_cache(input, &rope, &pages, &batch)?);
        }
        for result in results {
            for (found, x) in values(&result)?.chunks(cols).zip(x_values.chunks(cols)) {
                ensure_within(found, &rms_norm(x, &weights, eps), bound(dtype))
                    .with_context(|| format!("values like {:e}", x[0]))?;
            }
        }
        Ok(())
    };
    let mut cases = Cases::default();
    for (dtype, eps) in [(DType::F32, 0.), (DType::F32, 1e-36), (DType::BF16, EPS)] {
        for cols in [7, 128, 4096, 9000] {
            cases.check(format!("{dtype:?} {cols}, eps {eps:e}"), || check(dtype, cols, eps));
        }
    }
    cases.finish()
}

fn head_products_match_their_twin(device: &Device) -> Result<()> {
    let mut cases = Cases::default();
    for dtype in DTYPES {
        for (tokens, rows, cols) in [(1, 512, 128), (11, 128, 512), (8, 16, 32), (3, 5, 7)] {
            cases.check(format!("{dtype:?} {tokens} x {rows} x {cols}"), || {
                let (x, x_values) = random((tokens, 3, cols + 8), 1, dtype, device)?;
                let (weight, weights) = random((3, rows, cols), 2, dtype, device)?;
                let twin = |i: usize| {
                    dot(
                        &weights[i % (3 * rows) * cols..][..cols],
                        &x_values[i / rows * (cols + 8)..],
                    )
                };
                let found = ops::head_matmul(&x.narrow(2, 0, cols)?, &weight)?;
                ensure!(found.dims() == [tokens, 3, rows]);
                ensure_within(
                    &values(&found)?,
                    &(0..tokens * 3 * rows).map(twin).collect::<Vec<_>>(),
                    bound(dtype),
                )
            });
        }
    }
    cases.finish()
}

fn bad_arguments_are_refused(device: &Device) -> Result<()> {
    let ones = |dims: &[usize]| Tensor::ones(dims, DType::F32, device);
    let norm = RmsNorm::new(&ones(&[4])?, EPS)?;
    ensure_refused(norm.forward(&ones(&[2, 5])?), &["x has shape [2, 5]", "4"])?;
    ensure_refused(
        norm.forward_residual(&ones(&[2, 4])?, &ones(&[1, 4])?),
        &["residual", "[2, 4]"],
    )?;
    ensure_refused(RmsNorm::new(&ones(&[2, 2])?, EPS), &["weight has shape [2, 2]"])?;
    ensure_refused(RmsNorm::new(&ones(&[4])?, -1.), &["eps"])?;
    ensure_refused(
        ops::head_matmul(&ones(&[1, 2, 4])?, &ones(&[3, 5, 4])?),
        &["x has shape", "[1, 3, 4]"],
    )
}
