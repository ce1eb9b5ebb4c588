// Generated from src/cuda/abi by scripts/generate-abi. Do not edit.
use super::*;

macro_rules! layout {
    ($name:ident, $size:literal $(, $field:ident: $offset:literal)*) => {
        const _: fn($name) = |$name { $($field: _),* }| ();
        const _: () = assert!(size_of::<$name>() == $size);
        $(const _: () = assert!(std::mem::offset_of!($name, $field) == $offset);)*
    };
}

macro_rules! variants {
    ($name:ident $(, $variant:ident: $value:literal)*) => {
        const _: fn($name) = |value| match value { $($name::$variant => ()),* };
        $(const _: () = assert!($name::$variant as i32 == $value);)*
    };
}

layout!(LowRank, 88, x: 0, down: 8, up: 16, spans: 24, inner: 32, base: 40, out: 48, x_type: 56, factor_type: 60, out_type: 64, tokens: 68, ranks: 72, inputs: 76, outputs: 80);
layout!(Activate, 48, x: 0, out: 8, activation: 16, dtype: 36, rows: 40, cols: 44);
layout!(Fp8Pool, 16, bytes: 0, width: 8, scale: 12);
layout!(Query, 16, token: 0, position: 4, slot: 8, first_page: 12);
layout!(StoreRows, 72, pools: 0, rows: 32, queries: 48, dtype: 56, query_count: 60, heads: 64);
layout!(LoadRows, 40, pool: 0, rows: 16, out: 24, dtype: 32, count: 36);
layout!(HeadCopy, 72, source: 0, norm: 8, out: 16, token_stride: 24, head_stride: 32, heads: 40, width: 44, out_width: 48, first_col: 52, eps: 56, rotates: 60, to_cache: 64, grows: 68);
layout!(RopeAndCache, 416, copies: 0, queries: 360, frequencies: 368, dtype: 376, copy_count: 380, query_count: 384, pairs: 388, interleaved: 392, amplitude: 396, growth_period: 400, growth: 404, is_vectorized: 408);
layout!(QueryTile, 8, first_query: 0, queries: 4);
layout!(Attend, 144, q: 0, keys: 8, values: 16, sinks: 24, out: 32, queries: 40, tiles: 48, pages: 56, partial_sums: 64, partial_totals: 72, dtype: 80, tokens: 84, query_count: 88, tile_count: 92, pool_pages: 96, heads: 100, kv_heads: 104, key_width: 108, value_width: 112, window: 116, scale: 120, splits: 124, sms: 128, releasing_lanes: 132, is_fp8: 136, value_scale: 140);
layout!(RopeAndAttend, 560, rope: 0, attend: 416);
variants!(Type, F32: 0, F16: 1, Bf16: 2, E4M3: 3, E2M1: 4, E8M0: 5);
variants!(Function, None: 0, Swish: 1, GeluErf: 2, GeluTanh: 3, Relu: 4, Relu2: 5, Relu6: 6, Sigmoid: 7, HardSigmoid: 8, HardSwish: 9, Mish: 10, Elu: 11, LeakyRelu: 12);
variants!(Rounding, Standard: 0, RoundUp: 1, Floor: 2, CompressedTensors: 3);
layout!(ChipLimits, 12, shared_bytes: 0, cluster_blocks: 4, has_pdl: 8);
layout!(Queue, 32, stream: 0, device: 8, dependent: 12, limits: 16, checks_only: 28);
layout!(Source, 64, data: 0, scales: 8, global: 16, rows: 24, cols: 32, dtype: 36, scale_type: 40, block_rows: 44, block_cols: 48, shared_scale: 52, shared_global: 56);
layout!(Activation, 20, function: 0, parameter: 4, gated: 8, limit: 12, up_offset: 16);
layout!(Recipe, 24, element: 0, scale_type: 4, rounding: 8, amax_bound: 12, block_rows: 16, block_cols: 20);
layout!(Counts, 16, values: 0, is_signed: 8, limit: 12);
layout!(Rows, 48, count: 0, per_group: 8, source_row: 16, groups: 24, counts: 32);
layout!(InputRows, 144, source: 0, rows: 64, row_weights: 112, activation: 120, interleaved: 140);
layout!(Strided, 16, data: 0, stride: 8);
layout!(GatedNorm, 64, x: 0, gate: 8, weight: 24, out: 32, dtype: 40, rows: 44, groups: 48, width: 52, gates_first: 56, eps: 60);
layout!(SigmoidGate, 56, x: 0, gate: 8, gate_head_stride: 24, out: 32, dtype: 40, tokens: 44, heads: 48, width: 52);
layout!(Tokens, 48, data: 0, source_row: 8, block_scales: 16, row_scales: 24, rows: 32, row_bytes: 36, readable_rows: 40, terms: 44);
layout!(Tile, 16, group: 0, first_row: 4, rows: 8, group_tiles: 12);
layout!(Schedule, 96, tiles: 0, tile_count: 8, n_tiles_reciprocal: 16, tile_tokens: 24, dense_tile_rows: 28, tile_width: 32, n_tiles: 36, swizzle_log2: 40, blocks: 44, split: 48, paired: 52, promoted: 56, shared_bytes: 60, reads_weights_once: 64, tiles_are_ready: 68, tokens_by_tma: 72, box_rows: 76, staged: 80, releasing_lanes: 84, pdl_delay: 88);
layout!(LowRankUpdate, 24, inner: 0, up: 8, ranks: 16, padded_rows: 20);
layout!(Output, 120, data: 0, bias: 8, alpha: 16, row_weights: 24, block_scales: 32, finished: 40, completed: 48, dtype: 56, activation: 60, rounding: 80, amax_bound: 84, rows: 88, update: 96);
layout!(StreamK, 40, partial_sums: 0, flags: 8, launch_id: 16, first_tile: 24, share: 28, tile_stride: 32);
layout!(Gemm, 360, weights: 0, tokens: 56, schedule: 104, out: 200, stream_k: 320);
layout!(Matvec, 200, weights: 0, x: 56, out: 64, row_bytes: 184, strips: 188, half_sm_bytes: 192, fills_the_chip: 196);
layout!(DenseMatvec, 280, matvec: 0, norm: 200, is_plain: 272);
layout!(Slots, 260, experts: 0, weights: 128, count: 256);
layout!(ExpertMatvec, 336, matvec: 0, route: 200, slots: 272, shared_output: 280, shared_gate: 288, first_expert: 312, experts: 316, shared_experts: 320, shared_type: 324, weight_on_input: 328);
variants!(Scoring, Softmax: 0, Sigmoid: 1, SqrtSoftplus: 2);
layout!(Route, 72, logits: 0, bias: 8, weights: 16, ids: 24, dtype: 32, tokens: 36, experts: 40, top_k: 44, groups: 48, kept_groups: 52, scoring: 56, renormalize: 60, scaling_factor: 64);
layout!(Plan, 144, route: 0, tiles: 72, tile_count: 80, source_row: 88, groups: 96, row_weights: 104, slot_row: 112, first_expert: 120, experts: 124, shared_experts: 128, tile_rows: 132, row_step: 136);
layout!(PlanMasked, 56, counts: 0, tiles: 16, tile_count: 24, finished: 32, completed: 40, experts: 48, tile_rows: 52);
layout!(ZeroIdleRows, 40, counts: 0, data: 16, row_bytes: 24, experts: 32);
layout!(SharedGate, 24, weight: 0, tokens: 8, dtype: 16, bias: 20);
layout!(Combine, 88, rows: 0, slot_row: 8, weights: 16, shared_output: 24, shared_gate: 32, out: 56, row_type: 64, dtype: 68, tokens: 72, top_k: 76, shared_experts: 80, cols: 84);
layout!(Standing, 8, seat: 0, score: 4);
layout!(Miss, 8, expert: 0, slot: 4);
layout!(CacheCounters, 40, hits: 0, misses: 8, missed_bytes: 16, cpu_jobs: 24, request: 32);
layout!(CpuJob, 12, expert: 0, token: 4, factor: 8);
layout!(Mailbox, 404, asked: 0, layer: 4, job_count: 8, jobs: 12, answered: 396, has_failed: 400);
layout!(CpuExperts, 96, mailbox: 0, x: 8, tokens: 16, results: 24, source_row: 32, row_weights: 40, job_rows: 48, rows: 56, counters: 64, layer: 72, token_count: 76, row_bytes: 80, share: 88);
layout!(PlaceExperts, 168, tiles: 0, tile_count: 8, standings: 16, misses: 24, miss_count: 32, counters: 40, cpu: 48, expert_bytes: 144, experts: 152, cache_slots: 156, first_staging_slot: 160, may_evict: 164);
layout!(ExpertArray, 24, slots: 0, offset: 8, bytes: 16);
layout!(FetchExperts, 240, host: 0, misses: 8, miss_count: 16, arrays: 24, stride: 216, first_byte: 224, blocks: 232);
layout!(FetchRows, 40, table: 0, ids: 8, out: 16, table_rows: 24, rows: 28, row_bytes: 32);
variants!(Layout, Plain: 0, Fp8Tokens: 1, Bf16Terms: 2);
layout!(Amax, 168, input: 0, table: 144, block_rows: 152, block_cols: 156, per_group: 160);
layout!(Quantize, 232, input: 0, recipe: 144, given: 168, group_amax: 176, block_amax: 184, values: 192, scales: 200, outer_scales: 208, layout: 216, rounds: 220, terms: 224, shared_given: 228);
layout!(WeightPrefetch, 24, codes: 0, panels: 8, k_tiles: 12, parts: 16, bytes: 20);
layout!(QuantizeTokens, 112, source: 0, values: 8, block_scales: 16, row_scales: 24, out_row: 32, groups: 40, counts: 48, prefetch: 64, rounding: 88, amax_bound: 92, rows: 96, cols: 100, copies: 104);
layout!(NormAndQuantize, 184, norm: 0, quantize: 72);
layout!(Dequantize, 88, source: 0, out: 64, rows: 72, dtype: 80);
layout!(Swizzle, 48, from: 0, out: 8, matrices: 16, rows: 24, cols: 32, inverse: 40);
layout!(Spans, 32, starts: 0, before: 8, saves: 16, count: 24, rows: 28);
layout!(Conv, 104, spans: 0, x: 32, weight: 48, bias: 56, pool: 64, out: 72, channels: 80, dtype: 88, taps: 92, most_skipped: 96);
layout!(Scan, 280, input: 0, norm: 104, steps: 168, betas: 184, constants: 200, pool: 208, out: 216, chunks: 224, key_heads: 232, value_heads: 236, key_width: 240, value_width: 244, q_col: 248, k_col: 252, v_col: 256, least_step: 260, most_step: 264, l2_norm_eps: 268, most_serial_tokens: 272, is_vectorized: 276);
layout!(ChunkSummary, 40, best_score: 0, winner: 8, tied_winner: 16, ties: 24, largest_logit: 28, total: 32);
layout!(Cut, 24, wanted: 0, low: 8, high: 12, largest: 16);
layout!(Logprob, 8, token: 0, logprob: 4);
layout!(Sample, 88, logits: 0, table: 8, scores: 16, summaries: 24, likeliest: 32, histograms: 40, cuts: 48, out: 56, table_len: 64, rows: 72, cols: 76, negligible_score: 80);
layout!(Draw, 52, key: 0, inverse_temperature: 8, top_k: 12, top_p: 16, min_p: 20, repetition_penalty: 24, presence_penalty: 28, context_start: 32, context_len: 36, prompt_len: 40, has_logprobs: 44, likeliest: 48);
layout!(FeedTokens, 32, drawn: 0, ids: 8, count: 16, row_words: 20, rows: 24, vocab_size: 28);
layout!(Norm, 72, x: 0, residual: 8, weight: 16, sum: 24, out: 32, row_stride: 40, dtype: 48, rows: 52, cols: 56, x_scale: 60, eps: 64);
layout!(GatherRows, 40, table: 0, ids: 8, out: 16, dtype: 24, rows: 28, cols: 32, scale: 36);
layout!(Argmax, 32, logits: 0, candidates: 8, ids: 16, rows: 24, cols: 28);
layout!(HeadMatmul, 64, x: 0, weight: 8, out: 16, token_stride: 24, head_stride: 32, dtype: 40, tokens: 44, heads: 48, rows: 52, cols: 56);
variants!(TileFormat, Fp8: 0, Fp8Block: 1, Mxfp8: 2, Nvfp4: 3, Mxfp4: 4, Bf16: 5, Fp8Fine: 6, F16: 7, F32: 8);
layout!(Weights, 56, codes: 0, scales: 8, row_scales: 16, has_extreme_scales: 24, format: 32, rows: 36, panels: 40, k_tiles: 44, block_cols: 48, blocks: 52);
layout!(Pack, 136, source: 0, weights: 64, matrices: 120, first_group: 124, first_row: 128, row_stride: 132);
layout!(Fold, 96, weights: 0, factors: 56, row_scales: 64, codes: 72, norms: 80, groups: 88);
