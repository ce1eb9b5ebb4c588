//! What a MoE layer does around its two GEMMs. A slot is one choice of one token.

use super::common::{Counts, Queue, Type};
use super::gemm::Tile;
use super::{Const, Mut, Status};
use std::ffi::c_void;

#[repr(i32)]
#[derive(Clone, Copy, Debug, Default)]
pub enum Scoring {
    #[default]
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
    /// In a `Plan`, null means that `weights` and `ids` are given.
    pub logits: Const<c_void>,
    pub bias: Const<f32>,
    pub weights: Mut<f32>,
    pub ids: Mut<u32>,
    pub dtype: Type,
    pub tokens: i32,
    pub experts: i32,
    pub top_k: i32,
    pub groups: i32,
    pub kept_groups: i32,
    pub scoring: Scoring,
    pub renormalize: i32,
    pub scaling_factor: f32,
}

/// Routes, and sorts the slots of the experts held here into rows and tiles.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Plan {
    pub route: Route,
    pub tiles: Mut<Tile>,
    pub tile_count: Mut<i32>,
    /// The token of each sorted row.
    pub source_row: Mut<i32>,
    /// The expert of each sorted row.
    pub groups: Mut<i32>,
    /// The routing weight of each sorted row, or null.
    pub row_weights: Mut<f32>,
    /// `[tokens, top_k + shared_experts]` sorted rows. Negative for an expert that is not held here.
    pub slot_row: Mut<i32>,
    pub first_expert: i32,
    /// The routed experts that are held here.
    pub experts: i32,
    /// The groups after those, to which every token goes.
    pub shared_experts: i32,
    pub tile_rows: i32,
    /// An expert's rows are spread evenly over its tiles, in multiples of this power of two.
    pub row_step: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PlanMasked {
    pub counts: Counts,
    pub tiles: Mut<Tile>,
    pub tile_count: Mut<i32>,
    pub finished: Mut<u32>,
    pub completed: Mut<u32>,
    pub experts: i32,
    pub tile_rows: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ZeroIdleRows {
    pub counts: Counts,
    pub data: Mut<u8>,
    pub row_bytes: i64,
    pub experts: i32,
}

/// Weights the shared experts' rows by `sigmoid(token . weight + bias)`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SharedGate {
    /// Null: their weight is 1.
    pub weight: Const<f32>,
    pub tokens: Const<c_void>,
    pub dtype: Type,
    pub bias: f32,
}

/// Adds up each token's weighted rows.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Combine {
    pub rows: Const<c_void>,
    pub slot_row: Const<i32>,
    /// `[tokens, top_k]`, or null for ones.
    pub weights: Const<f32>,
    /// The output of a shared expert that ran apart: an aligned row for each token, or null.
    pub shared_output: Const<c_void>,
    pub shared_gate: SharedGate,
    pub out: Mut<c_void>,
    pub row_type: Type,
    pub dtype: Type,
    pub tokens: i32,
    pub top_k: i32,
    pub shared_experts: i32,
    pub cols: i32,
}

unsafe extern "C" {
    pub fn fp8_route(args: &Route, queue: &Queue) -> Status;
    pub fn fp8_plan(args: &Plan, queue: &Queue) -> Status;
    pub fn fp8_plan_masked(args: &PlanMasked, queue: &Queue) -> Status;
    pub fn fp8_zero_idle_rows(args: &ZeroIdleRows, queue: &Queue) -> Status;
    pub fn fp8_combine(args: &Combine, queue: &Queue) -> Status;
}
