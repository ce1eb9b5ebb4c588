//! The scales that quantizing computes.

/// The scale of one block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockScale {
    /// What the block's values are divided by. Formats with F32 scales store this.
    pub divisor: f32,
    /// What formats with 8-bit scales store.
    pub code: u8,
}

/// NVFP4's second-level scale. Producers store one form or the other, and compute with that one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GlobalScale {
    pub multiplier: f32,
    pub reciprocal: f32,
}

impl GlobalScale {
    pub(crate) const ONE: Self = Self { multiplier: 1., reciprocal: 1. };

    pub(crate) fn from_multiplier(multiplier: f32) -> Self {
        Self { multiplier, reciprocal: 1. / multiplier }
    }
}
