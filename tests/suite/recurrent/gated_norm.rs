use super::twin::{EPS, gated_norm};
use crate::attention::bound;
use crate::support::{Cases, DTYPES, randn, relative_error, values, views};
use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use candle_fp8::ops::GatedNorm;

on_every_device!(groups_of_any_width);

fn groups_of_any_width(device: &Device) -> Result<()> {
    let check = |(rows, groups, width): (usize, usize, usize), gates_first, dtype, scale: f64| {
        let cols = groups * width;
        let x = (randn((rows, cols), 1)? * scale)?.to_dtype(dtype)?;
        let gate = randn((rows, cols), 2)?.to_dtype(dtype)?;
        let weight = randn(if gates_first { cols } else { width }, 3)?;
        let expected =
            gated_norm(&values(&x)?, &values(&gate)?, &values(&weight)?, width, gates_first);
        let norm = match gates_first {
            true => GatedNorm::after_gate(&weight.to_device(device)?, groups, EPS)?,
            false => GatedNorm::before_gate(&weight.to_device(device)?, EPS)?,
        };
        for (name, gate) in
            views(&gate, device)?.into_iter().chain([("whole", gate.to_device(device)?)])
        {
            let error =
                relative_error(&values(&norm.forward(&x.to_device(device)?, &gate)?)?, &expected);
            ensure!(error < bound(dtype), "{name}: error {error:.2e}");
        }
        Ok(())
    };
    let mut cases = Cases::default();
    // On a GPU, the last two have several blocks for a row, and several groups for a warp.
    for sizes in [(5, 4, 128), (5, 3, 512), (5, 1, 4100), (5, 5, 7), (3, 20, 8), (1100, 20, 4)] {
        for gates_first in [false, true] {
            for (dtype, scale) in
                DTYPES.map(|dtype| (dtype, 1.)).into_iter().chain([(DType::F32, 1e25)])
            {
                let label = format!("{sizes:?}, gates first {gates_first}, {dtype:?}, {scale:e}");
                cases.check(label, || check(sizes, gates_first, dtype, scale));
            }
        }
    }
    cases.finish()
}
