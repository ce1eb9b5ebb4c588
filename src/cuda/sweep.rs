//! Sweeps shapes through the choice of kernel and the real launchers, for every kind of chip. The
//! launches are only checked against the chip's limits, so no GPU is needed.

use super::abi::{self, PANEL_ROWS, Queue, TILE_K, TileFormat, Type};
use super::chip::Chip;
use super::choice::{Chooser, Gemm};
use super::ffi::{self, Launcher};
use super::matvec::{Matvec, Work};
use super::problem::{Fp8Tokens, GemmKernel, Limits, ProblemShape};
use super::tuning::variants_of;
use crate::format::Dispatch;
use crate::format::limits::{
    MAX_CONV_TAPS, MAX_EXPERTS, MAX_FEATURES, MAX_HEAD_WIDTH, MAX_HEADS, MAX_SHARED_PARTS,
    MAX_TOP_K,
};
use crate::variant::{Tuning, with_kernel};
use candle_core::Result;

/// Stands for any memory that a launcher only needs to be there.
const PRESENT: abi::Pointer = 256;

fn chips() -> impl Iterator<Item = Chip> {
    let b200 = Chip { sms: 148, has_wgmma: false, compiled_for: 100, ..Chip::H100 };
    Chip::OTHERS.into_iter().chain([Chip::H100, b200])
}

fn queue_of(chip: &Chip) -> Queue {
    Queue { dependent: chip.has_pdl().into(), limits: chip.limits(), ..Queue::default() }
}

fn check<Args>(launcher: Launcher<Args>, args: &Args, queue: Queue) -> Result<()> {
    // SAFETY: a launch that is only checked follows no pointer.
    ffi::check("the launch", unsafe { launcher(args, &Queue { checks_only: 1, ..queue }) })
}

#[track_caller]
fn assert_fits<Args: std::fmt::Debug>(launcher: Launcher<Args>, args: &Args, chip: &Chip) {
    if let Err(error) = check(launcher, args, queue_of(chip)) {
        panic!("{error}\n{chip:?}\n{args:?}");
    }
}

fn weights(format: TileFormat, (rows, cols): (usize, usize)) -> abi::Weights {
    let (panels, k_tiles) = (rows.div_ceil(PANEL_ROWS) as i32, cols.div_ceil(TILE_K) as i32);
    abi::Weights { format, rows: rows as i32, panels, k_tiles, ..Default::default() }
}

/// The launch that `Product` would make. Only a driver can encode a tensor map, so it has none.
fn gemm(
    chooser: &Chooser,
    (weights, fp8): (&abi::Weights, Fp8Tokens),
    terms: usize,
    limits: Limits,
) -> (Launcher<abi::Gemm>, abi::Gemm) {
    let ([kernel], tiling) = chooser.kernels([(weights, fp8)]);
    let terms = if kernel.takes_fp8() { 1 } else { terms };
    let limits = Limits { wide: limits.wide && kernel == GemmKernel::A8, ..limits };
    let gemm = Gemm { chooser, kernel, tiling, weights, terms, limits };
    let (partition, _) = gemm.best();
    let (schedule, shares) = (gemm.schedule(partition), partition.stream_k);
    let share = shares.map_or(0, |shares| shares.share as i32);
    let args = abi::Gemm {
        weights: *weights,
        tokens: abi::Tokens { terms: terms as i32, ..Default::default() },
        out: abi::Output { bias: PRESENT, ..Default::default() },
        schedule: abi::Schedule { staged: 0, ..schedule },
        stream_k: abi::StreamK { share, ..Default::default() },
    };
    (kernel.launcher(), args)
}

/// Linear layers, MoE layers and masked ones, with what their callers may ask of a schedule.
fn problems() -> Vec<(ProblemShape, Limits)> {
    let free = Limits::default();
    let limited = Limits { unsplit: true, blocks: Some(20), ..free };
    let routed = |tokens, top_k, experts| {
        let dispatch =
            Dispatch { top_k, experts, first: 0, held: experts, shared: 1, weight_on_input: false };
        ProblemShape::routed(tokens, dispatch)
    };
    let with_tokens = |tokens| {
        [
            (ProblemShape::dense(tokens), free),
            (ProblemShape::dense(tokens), Limits { wide: true, ..free }),
            (routed(tokens, 2, 8), free),
            (routed(tokens, 8, 256), free),
            (ProblemShape::masked(4, tokens), free),
            (ProblemShape::masked(32, tokens), limited),
        ]
    };
    [1, 2, 3, 8, 9, 17, 33, 65, 129, 1000, 8192].into_iter().flat_map(with_tokens).collect()
}

#[test]
fn every_gemm_fits_every_chip() -> Result<()> {
    use Fp8Tokens::{Anyway, IfFaster, Never};
    use TileFormat::*;
    let sizes = [(8, 32), (1024, 512), (576, 7168), (4096, 12288), (151_936, 4096)];
    let formats = [Fp8, Fp8Block, Mxfp8, Nvfp4, Mxfp4, Bf16, Fp8Fine, F16, F32];
    let all_weights = formats.map(|format| sizes.map(|size| weights(format, size)));
    for chip in chips() {
        for name in variants_of(&chip) {
            let tuning = with_kernel(name, Tuning::current)?;
            for (shape, limits) in problems() {
                let chooser = Chooser { chip, tuning, shape };
                for weights in all_weights.as_flattened() {
                    for (fp8, terms) in [(Never, 1), (Never, 3), (IfFaster, 1), (Anyway, 1)] {
                        let (launcher, args) = gemm(&chooser, (weights, fp8), terms, limits);
                        assert_fits(launcher, &args, &chip);
                    }
                }
            }
        }
    }
    Ok(())
}

#[test]
fn products_of_one_token_fit_every_chip() -> Result<()> {
    use TileFormat::*;
    let sizes = [8, 768, 2880, 14_336, 28_672, 151_936];
    let sizes = sizes.into_iter().flat_map(|rows| sizes.map(|cols| (rows, cols)));
    let all = sizes
        .flat_map(|size| [Fp8, Fp8Block, Mxfp8, Nvfp4, Mxfp4, Bf16].map(|of| weights(of, size)));
    let (tuning, mut launches) = (Tuning::current()?, 0);
    for (chip, weights) in all.flat_map(|weights| chips().map(move |chip| (chip, weights))) {
        let plan = |work| Matvec::new((&chip, &tuning), &weights, work).map(|Matvec(args)| args);
        for (matvec, is_plain) in
            plan(Work::Dense).into_iter().flat_map(|args| [(args, 0), (args, 1)])
        {
            let args = abi::DenseMatvec { matvec, is_plain, ..Default::default() };
            assert_fits(abi::fp8_matvec, &args, &chip);
        }
        for slots in [1, 2, 9] {
            let route = abi::Route { top_k: slots as i32, ..Default::default() };
            let launchers: [Launcher<_>; 2] = [abi::fp8_experts_up, abi::fp8_experts_down];
            for (launcher, work) in
                launchers.into_iter().zip([Work::Up { slots }, Work::Down { slots }])
            {
                let Some(matvec) = plan(work) else { continue };
                assert_fits(
                    launcher,
                    &abi::ExpertMatvec { matvec, route, experts: 64, ..Default::default() },
                    &chip,
                );
                launches += 1;
            }
        }
    }
    assert!(launches > 1000, "only {launches} products took these kernels");
    Ok(())
}

#[test]
fn attention_fits_every_chip() {
    let attend = |dtype, key_width, value_width, query_count| abi::Attend {
        values: PRESENT,
        dtype,
        is_fp8: (dtype == Type::F16).into(),
        query_count,
        tile_count: 1,
        heads: 128,
        kv_heads: 8,
        key_width,
        value_width,
        splits: 33,
        ..Default::default()
    };
    let widest = 2 * MAX_HEAD_WIDTH as i32;
    for chip in chips() {
        for (dtype, queries) in [(Type::Bf16, 1), (Type::F16, 512)] {
            for width in (8..=576).step_by(8) {
                let args = attend(dtype, width, width, queries);
                assert_fits(abi::fp8_attend_decode, &args, &chip);
                assert_fits(abi::fp8_attend_decode, &abi::Attend { values: 0, ..args }, &chip);
                assert_fits(abi::fp8_attend_flash_mma, &args, &chip);
                let attend = abi::Attend { is_fp8: 0, ..args };
                assert_fits(
                    abi::fp8_rope_and_attend,
                    &abi::RopeAndAttend { attend, ..Default::default() },
                    &chip,
                );
            }
        }
        assert_fits(abi::fp8_attend_scalar, &attend(Type::F32, widest, widest, 1), &chip);
        let mut rope = abi::RopeAndCache { copy_count: 1, query_count: 1, ..Default::default() };
        (rope.pairs, rope.copies[0].heads) = (MAX_HEAD_WIDTH as i32 / 2, 128);
        assert_fits(abi::fp8_rope_and_cache, &rope, &chip);
    }
}

#[test]
fn scans_fit_every_chip() {
    for chip in chips() {
        for (sequences, heads, value_width) in [(1, 1, 1), (8192, MAX_HEADS, MAX_HEAD_WIDTH)] {
            let spans = abi::Spans { count: sequences, rows: 8192, ..Default::default() };
            let channels = (MAX_FEATURES / MAX_CONV_TAPS) as i64;
            let input = abi::Conv { spans, channels, taps: 8, ..Default::default() };
            let (value_heads, value_width) = (heads as i32, value_width as i32);
            let scan = abi::Scan {
                input,
                key_heads: value_heads,
                value_heads,
                value_width,
                ..Default::default()
            };
            assert_fits(abi::fp8_short_conv, &input, &chip);
            assert_fits(abi::fp8_scan_tokens, &scan, &chip);
            assert_fits(abi::fp8_scan_tokens, &abi::Scan { is_vectorized: 1, ..scan }, &chip);
            assert_fits(abi::fp8_scan_chunks, &scan, &chip);
        }
    }
}

#[test]
fn routing_fits_every_chip() {
    for chip in chips() {
        for experts in 1..=MAX_EXPERTS as i32 {
            for (tokens, groups) in [(1, 1), (8, experts), (32, 1), (33, experts), (1 << 24, 1)] {
                let top_k = experts.min(MAX_TOP_K as i32);
                let route = abi::Route { tokens, experts, top_k, groups, ..Default::default() };
                let plan = abi::Plan {
                    route: abi::Route { logits: PRESENT, ..route },
                    experts,
                    shared_experts: MAX_SHARED_PARTS as i32,
                    ..Default::default()
                };
                assert_fits(abi::fp8_route, &route, &chip);
                assert_fits(abi::fp8_plan, &plan, &chip);
            }
            assert_fits(
                abi::fp8_place_experts,
                &abi::PlaceExperts { experts, ..Default::default() },
                &chip,
            );
        }
    }
}

#[test]
fn a_launch_past_a_limit_is_refused() -> Result<()> {
    let (chip, tuning) = (Chip::H100, with_kernel("width=128,split=4", Tuning::current)?);
    let chooser = Chooser { chip, tuning, shape: ProblemShape::dense(64) };
    let weights = weights(TileFormat::Fp8, (1024, 4096));
    let (launcher, args) = gemm(&chooser, (&weights, Fp8Tokens::Never), 1, Limits::default());
    let within = |limits| check(launcher, &args, Queue { limits, ..queue_of(&chip) }).is_ok();
    let (own, small) = (chip.limits(), Chip::OTHERS[1].limits());
    assert!(within(own));
    assert!(!within(abi::ChipLimits { shared_bytes: small.shared_bytes, ..own }));
    assert!(!within(abi::ChipLimits { cluster_blocks: small.cluster_blocks, ..own }));
    assert!(!within(abi::ChipLimits { has_pdl: small.has_pdl, ..own }));
    Ok(())
}
