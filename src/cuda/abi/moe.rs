//! What a MoE layer does around its two GEMMs. A slot is one choice of one token.

use super::common::{Counts, Queue, Type};
use super::gemm::Tile;
use super::{Const, Mut, Status};
use std::ffi::c_void;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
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
    pub sigmoid: i32,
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
    /// The sorted row of each slot. Negative for an expert that is held elsewhere.
    pub slot_row: Mut<i32>,
    pub first_expert: i32,
    pub experts: i32,
    pub tile_rows: i32,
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

/// Adds up each token's weighted rows.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Combine {
    pub rows: Const<c_void>,
    pub slot_row: Const<i32>,
    pub weights: Const<f32>,
    pub out: Mut<c_void>,
    pub row_type: Type,
    pub dtype: Type,
    pub tokens: i32,
    pub top_k: i32,
    pub cols: i32,
}

unsafe extern "C" {
    pub fn fp8_route(args: &Route, queue: &Queue) -> Status;
    pub fn fp8_plan(args: &Plan, queue: &Queue) -> Status;
    pub fn fp8_plan_masked(args: &PlanMasked, queue: &Queue) -> Status;
    pub fn fp8_zero_idle_rows(args: &ZeroIdleRows, queue: &Queue) -> Status;
    pub fn fp8_combine(args: &Combine, queue: &Queue) -> Status;
}
