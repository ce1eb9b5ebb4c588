//! The rotation of rotary position embeddings (RoPE).

#[derive(Clone, Debug)]
pub(crate) struct Rotation {
    /// Radians a position, for each pair of channels.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosines and sines.
    pub amplitude: f32,
    /// The channels of a pair are neighbours; otherwise they are as far apart as there are pairs.
    pub interleaved: bool,
}
