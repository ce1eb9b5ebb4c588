use super::super::abi::Schedule;
use super::*;
use crate::format::Dispatch;

fn schedule(shape: ProblemShape, format: TileFormat, panels: i32, limits: Limits) -> Schedule {
    plan(shape, format, (panels, 56), limits).1
}

fn plan(
    shape: ProblemShape,
    format: TileFormat,
    (panels, k_tiles): (i32, i32),
    limits: Limits,
) -> (Partition, Schedule) {
    let weights = Weights { format, rows: 64 * panels, panels, k_tiles, ..Default::default() };
    let tuning = Tuning { gemv: Some(false), ..Default::default() };
    let chooser = Chooser { chip: Chip::H100, tuning, shape };
    let ([kernel], tiling) = chooser.kernels([(&weights, Fp8Tokens::IfFaster)]);
    let weights = &weights;
    let gemm = Gemm { chooser: &chooser, kernel, tiling, weights, terms: 1, limits };
    let (partition, _) = gemm.best();
    (partition, gemm.schedule(partition))
}

fn shapes() -> impl Iterator<Item = (usize, TileFormat, i32)> {
    let with_format = |tokens| [TileFormat::Fp8Block, TileFormat::Nvfp4].map(|f| (tokens, f));
    let pairs = [1, 9, 17, 33, 65, 129, 1000, 8192].into_iter().flat_map(with_format);
    pairs.flat_map(|(tokens, format)| [1, 9, 64, 112, 448].map(|n| (tokens, format, n)))
}

#[test]
fn a_block_that_splits_k_has_one_tile() {
    for (tokens, format, panels) in shapes() {
        let found = schedule(ProblemShape::dense(tokens), format, panels, Limits::default());
        let tiles = tokens.div_ceil(found.tile_tokens as usize) as i32 * found.n_tiles;
        let is_split = found.split > 1 || found.tile_width == 64;
        assert!(!is_split || found.blocks == tiles * found.split, "{found:?}");
        assert!(found.blocks as usize <= 2 * Chip::H100.sms, "{found:?}");
    }
}

#[test]
fn a_limit_on_sms_holds() {
    for (tokens, format, panels) in shapes() {
        let limits = Limits { unsplit: true, blocks: Some(7), ..Limits::default() };
        let found = schedule(ProblemShape::masked(4, tokens), format, panels, limits);
        assert!((1..=7).contains(&found.blocks) && found.pdl_delay == i32::MAX, "{found:?}");
    }
}

fn choice(
    chip: Chip,
    tokens: usize,
    (rows, cols): (i32, i32),
    format: TileFormat,
    fp8: Fp8Tokens,
) -> (GemmKernel, usize) {
    let weights =
        Weights { format, rows, panels: rows / 64, k_tiles: cols / 128, ..Default::default() };
    let chooser = Chooser {
        chip,
        tuning: Tuning { low_latency: true, ..Default::default() },
        shape: ProblemShape::dense(tokens),
    };
    let ([kernel], tiling) = chooser.kernels([(&weights, fp8)]);
    (kernel, tiling.tokens)
}

#[test]
fn tokens_are_rounded_only_where_that_saves_time() {
    let takes_fp8 = |chip, tokens, size| {
        choice(chip, tokens, size, TileFormat::Fp8Block, Fp8Tokens::IfFaster).0.takes_fp8()
    };
    let [a100, _, rtx_4090, _] = Chip::OTHERS;
    assert_eq!(
        [16, 64, 4096].map(|tokens| takes_fp8(Chip::H100, tokens, (8192, 8192))),
        [false, true, true]
    );
    assert!(!takes_fp8(Chip::H100, 128, (256, 256)));
    assert_eq!([a100, rtx_4090].map(|chip| takes_fp8(chip, 4096, (8192, 8192))), [false, true]);
}

#[test]
fn only_many_tokens_pay_for_folding() {
    let kernel =
        |tokens| choice(Chip::H100, tokens, (8192, 8192), TileFormat::Nvfp4, Fp8Tokens::IfFolded).0;
    assert_eq!([128, 2048].map(kernel), [GemmKernel::A16, GemmKernel::A8]);
}

#[test]
fn a_narrow_layer_gets_short_tiles() {
    assert!(choice(Chip::H100, 256, (128, 4096), TileFormat::Bf16, Fp8Tokens::Never).1 < 128);
}

#[test]
fn a_short_gemm_after_a_gemm_leaves_half_of_each_sm_to_the_next() {
    let blocks = |format, panels| {
        schedule(ProblemShape::dense(16), format, panels, Limits::default()).blocks as usize
    };
    for format in [TileFormat::Fp8Block, TileFormat::Nvfp4] {
        assert!((96..=Chip::H100.sms).contains(&blocks(format, 64)), "{format:?}");
    }
    // Decoding more FP4 than that gains from both halves.
    assert!(blocks(TileFormat::Nvfp4, 112) > Chip::H100.sms);
}

#[test]
fn stream_k_does_not_read_large_weights_again() {
    for tokens in [300, 384, 600] {
        let shape = ProblemShape::dense(tokens);
        let (found, _) = plan(shape, TileFormat::Mxfp8, (160, 112), Limits::default());
        let is_out_of_step = found.stream_k.is_some_and(|of| of.first_tile == 0 && of.straddles());
        assert!(!is_out_of_step, "{tokens} tokens: {found:?}");
    }
}

#[test]
fn a_half_empty_tile_does_not_make_all_tiles_narrow() {
    let dispatch =
        Dispatch { top_k: 8, experts: 128, first: 0, held: 128, shared: 0, weight_on_input: false };
    let shape = ProblemShape::routed(4096, dispatch);
    assert_eq!(plan(shape, TileFormat::Nvfp4, (18, 16), Limits::default()).0.width, 256);
}

#[test]
fn large_clusters_of_half_blocks_are_avoided() {
    for (format, panels) in [(TileFormat::Nvfp4, 64), (TileFormat::Fp8Block, 80)] {
        let found = schedule(ProblemShape::dense(4), format, panels, Limits::default());
        assert!(found.split <= 2 || found.blocks as usize > Chip::H100.sms, "{found:?}");
    }
}

#[test]
fn experts_that_just_overflow_a_tile_get_pairs() {
    let is_paired = |experts, (hidden, width): (i32, i32)| {
        let (top_k, held) = (8, experts);
        let dispatch =
            Dispatch { top_k, experts, first: 0, held, shared: 0, weight_on_input: false };
        let (shape, format) = (ProblemShape::routed(4096, dispatch), TileFormat::Fp8Block);
        let both = [(2 * width, hidden), (hidden, width)].map(|(rows, cols)| Weights {
            format,
            rows,
            panels: rows / 64,
            k_tiles: cols / 128,
            ..Default::default()
        });
        let chooser = Chooser { chip: Chip::H100, tuning: Tuning::default(), shape };
        chooser.kernels(both.each_ref().map(|weights| (weights, Fp8Tokens::IfFaster))).1.paired
    };
    assert_eq!([is_paired(256, (7168, 256)), is_paired(128, (2048, 768))], [true, false]);
}
