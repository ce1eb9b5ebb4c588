//! A pool's keys or values, which are floats or FP8.

use crate::cpu::kernel::Kernel;
use crate::cpu::matrices::Matrices;
use crate::cpu::rows::Rows;
use crate::cpu::scratch::Scratch;
use crate::cpu::simd::{LANES, Lanes, Simd, Upcoming};
use crate::format::element::{decode_e4m3, decode_e8m0};
use crate::format::{BatchEntry, Fp8Rows, PAGE_TOKENS};
use std::ops::Range;

/// Rows are numbered through `[pages, kv_heads, PAGE_TOKENS]`.
#[derive(Clone, Copy)]
pub(crate) enum Cached<'a> {
    Floats(Matrices<'a>),
    Fp8(Fp8Rows, &'a [u8]),
}

impl<'a> Cached<'a> {
    /// [`Rows::read`] for rows of one page.
    #[inline(always)]
    pub(super) fn read<'b>(
        &self,
        simd: impl Simd,
        rows: Range<usize>,
        cols: usize,
        buffer: &'b mut [Lanes],
    ) -> Rows<'b>
    where
        'a: 'b,
    {
        match *self {
            Self::Floats(matrices) => Rows::read(simd, &matrices, rows, cols, buffer),
            Self::Fp8(format, pool) => Rows::filled(
                rows,
                cols,
                buffer,
                #[inline(always)]
                |row, out| decode(simd, (format, pool), row, out),
            ),
        }
    }

    /// [`Matrices::upcoming`] for rows of one page.
    #[inline(always)]
    pub(super) fn upcoming(&self, rows: Range<usize>, steps: usize) -> Upcoming<'a> {
        match *self {
            Self::Floats(matrices) => matrices.upcoming(rows, steps),
            Self::Fp8(format, pool) => {
                let first = format.place(rows.start).0.start;
                Upcoming::new(
                    pool.get(first..first + rows.len() * format.width).unwrap_or_default(),
                    steps,
                )
            }
        }
    }
}

/// Fills `out` with the first channels of a row.
#[inline(always)]
fn decode(simd: impl Simd, (format, pool): (Fp8Rows, &[u8]), row: usize, out: &mut [f32]) {
    let (codes, power) = format.place(row);
    let factor = decode_e8m0(pool[power]) * format.scale;
    let (codes, rest) = pool[codes][..out.len()].as_chunks::<LANES>();
    let (out, out_rest) = out.as_chunks_mut();
    for (out, codes) in out.iter_mut().zip(codes) {
        // As F16 these bits are the value over 256.
        let mut halves = [0; LANES];
        for (half, &code) in halves.iter_mut().zip(codes) {
            *half = (i16::from(code.cast_signed()) << 7).cast_unsigned() & 0xbf80;
        }
        *out = simd.to_lanes(simd.mul(simd.load_f16(&halves), simd.splat_f32(256. * factor)));
    }
    for (out, &code) in out_rest.iter_mut().zip(rest) {
        *out = decode_e4m3(code) * factor;
    }
}

/// Rounds the new tokens of `entries`, which are `x [tokens, heads, width]`, into their rows.
pub(crate) fn store_fp8_rows(
    x: &Matrices,
    entries: &[BatchEntry],
    format: Fp8Rows,
    pool: &mut [u8],
) {
    let slots = entries.iter().flat_map(|entry| entry.positions().map(|at| entry.slot(at)));
    let (values, heads) = (&mut *Scratch::new(x.cols), x.rows);
    with_simd!(Kernel::current(), |simd| for (token, slot) in slots.enumerate() {
        for head in 0..heads {
            x.read_floats(simd, token * heads + head, values);
            let row = (slot / PAGE_TOKENS * heads + head) * PAGE_TOKENS + slot % PAGE_TOKENS;
            format.encode(values, row, pool);
        }
    })
}

pub(crate) fn load_fp8_rows(rows: &[u32], format: Fp8Rows, pool: &[u8]) -> Vec<f32> {
    let mut out = vec![0.; rows.len() * format.width];
    with_simd!(Kernel::current(), |simd| for (&row, out) in
        rows.iter().zip(out.chunks_mut(format.width))
    {
        decode(simd, (format, pool), row as usize, out);
    });
    out
}
