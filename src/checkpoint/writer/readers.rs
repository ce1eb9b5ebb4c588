//! What transformers and vLLM will make of the output. This crate reads all of it.

use super::source::{Item, Origin};
use crate::format::{Format, merged_layers};
use std::collections::HashSet;

pub fn warnings(items: &[Item], format: Format) -> Vec<String> {
    let found = [
        ragged_blocks(items, format),
        experts(items, format),
        half_skipped(items),
        unknown_stack(items),
    ];
    found.into_iter().flatten().collect()
}

fn ragged_blocks(items: &[Item], format: Format) -> Option<String> {
    let Format::Fp8Block { rows, cols } = format else { return None };
    // transformers divides a matrix evenly among its scales, which is right for one short block.
    let is_ragged = |size: usize, block| size > block && !size.is_multiple_of(block);
    let item = items.iter().filter(|item| item.quantize).find(
        |item| matches!(*item.dims, [.., outputs, inputs] if is_ragged(outputs, rows) || is_ragged(inputs, cols)),
    )?;
    Some(format!(
        "transformers will refuse or misread this model, since blocks of {rows} x {cols} do not \
         divide the shape {:?} of {}; it reads fp8-channel",
        item.dims, item.name
    ))
}

fn experts(items: &[Item], format: Format) -> Option<String> {
    let item = items.iter().find(|item| item.quantize && item.expert().is_some())?;
    let warning = match (item.origin, format) {
        (Origin::GraniteStack, _) => {
            "transformers will leave Granite's experts at random values, since they are written one \
             by one, as for vLLM; skip `experts` for a model that it reads"
        }
        (Origin::InterleavedStack, _) => {
            "transformers and vLLM will refuse gpt-oss's experts, which are written one by one; they \
             read its publisher's MXFP4 checkpoint"
        }
        (_, Format::Nvfp4) => {
            "transformers will drop the global scales of nvfp4 experts; it reads mxfp4 and fp8-channel"
        }
        (_, Format::Mxfp8) => "transformers will refuse mxfp8 experts; it reads fp8-channel",
        _ => return None,
    };
    Some(warning.into())
}

fn half_skipped(items: &[Item]) -> Option<String> {
    let quantized: HashSet<_> = items.iter().filter_map(Item::quantized_layer).collect();
    items.iter().filter(|item| !item.quantize).filter_map(Item::layer).find_map(|plain| {
        let other = merged_layers(plain).into_iter().find(|other| quantized.contains(&**other))?;
        Some(format!(
            "vLLM and SGLang will refuse this model, since they merge the plain {plain} with the \
             quantized {other}; skip both or neither"
        ))
    })
}

fn unknown_stack(items: &[Item]) -> Option<String> {
    let is_stack = |item: &&Item| {
        let is_in_block = item.name.contains("experts") || item.name.contains(".moe.");
        item.origin == Origin::Tensor && item.dims.len() == 3 && is_in_block
    };
    let name = &items.iter().find(is_stack)?.name;
    Some(format!("{name} and its like stay unquantized, since this layout of experts is unknown"))
}
