//! The tokens that a step will draw, which the next step takes before the host has them.

use super::abi;
use super::call::Call;
use super::side_stream::{SideStream, download};
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::CudaEvent;
use candle_core::{Result, Tensor};
use std::rc::Rc;

pub(crate) struct Drawn {
    /// Contiguous U32 rows, each of which begins with a token.
    rows: Tensor,
    is_written: CudaEvent,
    /// On the step's own stream, a copy would wait for the next step too.
    reader: Rc<SideStream>,
}

impl Drawn {
    /// The step that writes `rows` has just been queued. `last` is the one before it.
    pub fn new(rows: &Tensor, last: Option<&Self>) -> Result<Self> {
        let (rows, stream) = (rows.contiguous()?, rows.device().as_cuda_device()?.cuda_stream());
        let reader = match last {
            Some(last) => last.reader.clone(),
            None => SideStream::new(stream.context())?.into(),
        };
        Ok(Self { rows, is_written: stream.record_event(None).w()?, reader })
    }

    /// Fills `ids` with the tokens, and then with copies of the last. A row that has no token gives 0.
    pub fn feed(&self, ids: &Tensor, vocab_size: usize) -> Result<()> {
        let (count, row_words) = self.rows.dims2()?;
        Call::run(ids.device().as_cuda_device()?, |call| {
            let args = abi::FeedTokens {
                drawn: call.read(&self.rows)?,
                ids: call.read(ids)?,
                count: count as i32,
                row_words: row_words as i32,
                rows: ids.elem_count() as i32,
                vocab_size: vocab_size as u32,
            };
            // SAFETY: the sizes are those of the tensors.
            unsafe { call.launch(abi::fp8_feed_tokens, &args) }
        })
    }

    /// Waits for the step.
    pub fn read(&self) -> Result<Vec<u32>> {
        let stream = self.rows.device().as_cuda_device()?.cuda_stream();
        let (start, mut words) =
            (Call::new(&stream)?.read(&self.rows)?, vec![0; self.rows.elem_count()]);
        self.reader.wait(&self.is_written).w()?;
        // SAFETY: `self` holds the rows.
        unsafe { download(&self.reader, start, &mut words) }.map(|()| words)
    }
}
