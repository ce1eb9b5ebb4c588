use super::{bound, dot, ensure_within, random, rms_norm};
use crate::support::{Cases, DTYPES, ensure_refused, values, views};
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_fp8::ops::{self, RmsNorm};

on_every_device!(norms_match_their_twin, head_products_match_their_twin, bad_arguments_are_refused);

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
