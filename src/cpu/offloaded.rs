//! The experts that the CPU computes for a GPU, each for one token.

use super::activation;
use super::crew::Crew;
use super::kernel::Kernel;
use super::matmul::{GpuTiles, PANEL_ROWS};
use crate::format::FusedActivation;
use half::bf16;
use half::slice::HalfFloatSliceExt;
use std::array::from_fn;

pub(crate) struct ExpertJob<'a> {
    /// Gate and up in alternate rows, and down. Each has a bias for every row, or none.
    pub products: [(GpuTiles<'a>, &'a [f32]); 2],
    pub activation: FusedActivation,
    pub width: usize,
    pub token: &'a [bf16],
    /// Multiplies the token.
    pub factor: f32,
    pub out: &'a mut [bf16],
}

/// Rounds where a GPU does: the activation's results, and the outputs.
pub(crate) fn run_experts(crew: &mut Crew, jobs: &mut [ExpertJob]) {
    let weighted = |job: &ExpertJob| job.token.iter().map(|x| x.to_f32() * job.factor).collect();
    let mut values: Vec<Vec<f32>> = jobs.iter().map(weighted).collect();
    values = multiply(crew, jobs, 0, &values);
    for (job, values) in jobs.iter().zip(&mut values) {
        let column = |first| values[first..].iter().copied().step_by(job.activation.inputs());
        let (mut results, ups): (Vec<_>, Vec<_>) = (column(0).collect(), column(1).collect());
        with_simd!(Kernel::current(), |_| activation::apply(job.activation, &mut results, &ups));
        *values =
            results[..job.width].iter().map(|&value| bf16::from_f32(value).to_f32()).collect();
    }
    values = multiply(crew, jobs, 1, &values);
    for (job, values) in jobs.iter_mut().zip(values) {
        job.out.convert_from_f32_slice(&values[..job.out.len()]);
    }
}

/// One of the two products of each job. It includes the rows that pad a matrix.
fn multiply(
    crew: &mut Crew,
    jobs: &[ExpertJob],
    product: usize,
    inputs: &[Vec<f32>],
) -> Vec<Vec<f32>> {
    let (kernel, products) = (Kernel::current(), jobs.iter().map(|job| job.products[product]));
    let tokens: Vec<_> =
        products.clone().zip(inputs).map(|((tiles, _), x)| tiles.spread(x)).collect();
    let room = |(tiles, _): (GpuTiles, _)| {
        vec![[0.; PANEL_ROWS]; tiles.row_scales.len() / PANEL_ROWS * tiles.runs()]
    };
    let mut parts: Vec<_> = products.clone().map(room).collect();
    let tasks =
        products.clone().zip(&tokens).zip(&mut parts).flat_map(|(((tiles, _), token), parts)| {
            parts.iter_mut().enumerate().map(move |task| (tiles, &token[..], task))
        });
    crew.for_each(tasks, |(tiles, token, (run, part))| *part = tiles.multiply(kernel, run, token));
    let finish = |((tiles, biases), parts): ((GpuTiles, &[f32]), Vec<[f32; PANEL_ROWS]>)| {
        let add = |sums: [f32; PANEL_ROWS], part: &[f32; PANEL_ROWS]| {
            from_fn(|row| sums[row] + part[row])
        };
        let sums =
            parts.chunks(tiles.runs()).flat_map(|runs| runs.iter().fold([0.; PANEL_ROWS], add));
        let mut out: Vec<f32> =
            sums.zip(tiles.row_scales).map(|(sum, scale)| sum * scale).collect();
        out.iter_mut().zip(biases).for_each(|(sum, bias)| *sum += bias);
        out
    };
    products.zip(parts).map(finish).collect()
}
