//! Stop strings, which may begin and end inside tokens.

use std::ops::Range;

/// Collects text up to the first stop string, and never releases a part of one.
pub struct StopFilter<'a> {
    stops: &'a [String],
    text: String,
    /// The parts of `text` that stop strings match, and that are not shown.
    hidden: Vec<Range<usize>>,
    released: usize,
    has_stopped: bool,
}

impl<'a> StopFilter<'a> {
    pub fn new(stops: &'a [String]) -> Self {
        Self { stops, text: String::new(), hidden: Vec::new(), released: 0, has_stopped: false }
    }

    /// Adds `piece`, and returns the text that can no longer be the start of a stop string.
    pub fn push(&mut self, piece: &str) -> String {
        if self.has_stopped {
            return String::new();
        }
        self.text.push_str(piece);
        let (start, held) = (self.released, &self.text[self.released..]);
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
        self.shown(start..self.released)
    }

    /// [`Self::push`] for a piece that may be part of a stop string, but is never returned.
    pub fn push_hidden(&mut self, piece: &str) -> String {
        self.hidden.push(self.text.len()..self.text.len() + piece.len());
        self.push(piece)
    }

    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    pub fn held_back(&self) -> String {
        self.shown(self.released..self.text.len())
    }

    pub fn into_text(self) -> String {
        self.shown(0..self.text.len())
    }

    fn shown(&self, part: Range<usize>) -> String {
        let is_shown = |at: usize| {
            let next = self.hidden.partition_point(|hidden| hidden.end <= at);
            self.hidden.get(next).is_none_or(|hidden| at < hidden.start)
        };
        let characters = self.text[part.clone()].char_indices();
        characters.filter(|(at, _)| is_shown(part.start + at)).map(|(_, c)| c).collect()
    }
}
