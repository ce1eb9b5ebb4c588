//! What a branch of a layer computes.

mod attention;
mod feed_forward;

pub(super) use attention::Attention;
pub(super) use feed_forward::FeedForward;
