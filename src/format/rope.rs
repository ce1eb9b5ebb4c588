//! The rotation of rotary position embeddings (RoPE).

#[derive(Clone, Debug)]
pub(crate) struct Rotation {
    /// Radians a position, for each pair of channels.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosines and sines.
    pub amplitude: f32,
    /// The channels of a pair are neighbours; otherwise they are as far apart as there are pairs.
    pub interleaved: bool,
    pub growth: Option<QueryGrowth>,
}

/// A factor of the queries that rises with the position.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QueryGrowth {
    pub beta: f32,
    pub period: usize,
}

impl QueryGrowth {
    pub(crate) fn at(self, position: usize) -> f32 {
        1. + self.beta * ((position / self.period) as f32).ln_1p()
    }
}
