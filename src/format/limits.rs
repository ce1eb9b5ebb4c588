//! Sizes past which a call is refused before it allocates. All lie at or above real models'.

/// Experts that a router chooses from.
pub(crate) const MAX_EXPERTS: usize = 2048;
/// Experts that one token goes to.
pub(crate) const MAX_TOP_K: usize = 64;
/// Parts of a shared expert that run beside the routed experts.
pub(crate) const MAX_SHARED_PARTS: usize = 32;
/// Tokens in one call. With a row for each expert and part, rows still have a 32-bit index.
pub(crate) const MAX_TOKENS: usize = 1 << 24;
/// Rows or columns of one weight.
pub(crate) const MAX_FEATURES: usize = 1 << 24;
/// Layers of one model.
pub(crate) const MAX_LAYERS: usize = 1 << 12;
/// Attention heads of one layer.
pub(crate) const MAX_HEADS: usize = 1 << 12;
/// Channels of one head. Latent attention may have two parts of this width.
pub(crate) const MAX_HEAD_WIDTH: usize = 1 << 12;
/// Channels of a scan's keys. A GPU keeps a column of the state in the registers of eight lanes.
pub(crate) const MAX_SCAN_KEY_WIDTH: usize = 256;
/// Tokens that a short convolution spans.
pub(crate) const MAX_CONV_TAPS: usize = 8;
