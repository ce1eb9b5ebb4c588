//! Stop strings, which may begin and end inside tokens.

/// Collects text up to the first stop string, and never releases a part of one.
pub struct StopFilter<'a> {
    stops: &'a [String],
    text: String,
    released: usize,
    has_stopped: bool,
}

impl<'a> StopFilter<'a> {
    pub fn new(stops: &'a [String]) -> Self {
        Self { stops, text: String::new(), released: 0, has_stopped: false }
    }

    /// Adds `piece`, and returns the text that can no longer be the start of a stop string.
    pub fn push(&mut self, piece: &str) -> &str {
        self.text.push_str(piece);
        let (start, held) = (self.released, self.held_back());
        let length = match self.stops.iter().filter_map(|stop| held.find(stop)).min() {
            Some(length) => {
                self.text.truncate(start + length);
                self.has_stopped = true;
                length
            }
            None => {
                let may_stop =
                    |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&held[at..]));
                held.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(held.len())
            }
        };
        self.released += length;
        &self.text[start..self.released]
    }

    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    pub fn held_back(&self) -> &str {
        &self.text[self.released..]
    }

    pub fn into_text(self) -> String {
        self.text
    }
}
