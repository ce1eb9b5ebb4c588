//! Guesses the next tokens from the text so far.

use candle_core::Device;

/// After a shorter repetition, the guess is wrong too often to pay for its check.
const SHORTEST_MATCH: usize = 4;
/// Longer repetitions are all taken as equally good, which bounds the search.
const LONGEST_MATCH: usize = 32;

/// The longest draft whose step takes the kernels for a few tokens, and so little more time than one.
pub fn usual_length(device: &Device) -> usize {
    if device.is_cpu() { 3 } else { 7 }
}

/// What followed the longest earlier occurrence of the end of `tokens`, and the latest among equals.
/// The longer that occurrence, the more tokens are guessed, up to `most`.
pub fn look_up(tokens: &[u32], most: usize) -> &[u32] {
    let (mut longest, mut start) = (0, 0);
    for end in (1..tokens.len()).rev() {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
        let length = pairs.take_while(|(earlier, last)| earlier == last).count();
        if length > longest {
            (longest, start) = (length, end);
        }
        if longest == LONGEST_MATCH {
            break;
        }
    }
    let count = (longest + 1).saturating_sub(SHORTEST_MATCH).min(most);
    &tokens[start..tokens.len().min(start + count)]
}
