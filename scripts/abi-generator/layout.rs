//! Lays structs out by C's rules, and has both compilers assert the same numbers.

use anyhow::{Result, bail};
use cbindgen::ir::{IntKind, ItemContainer, PrimitiveType, ReprAlign, Struct, Type};
use std::fmt::Write;

const CPP_MACROS: &str = "
#define SIZE(T, bytes) static_assert(sizeof(T) == bytes)
#define OFFSET(T, field, bytes) static_assert(offsetof(T, field) == bytes)

";

// The pattern and the match are exhaustive, so a field or a variant that C++ lacks does not compile.
const RUST_MACROS: &str = "use super::*;

macro_rules! layout {
    ($name:ident, $size:literal $(, $field:ident: $offset:literal)*) => {
        const _: fn($name) = |$name { $($field: _),* }| ();
        const _: () = assert!(size_of::<$name>() == $size);
        $(const _: () = assert!(std::mem::offset_of!($name, $field) == $offset);)*
    };
}

macro_rules! variants {
    ($name:ident $(, $variant:ident: $value:literal)*) => {
        const _: fn($name) = |value| match value { $($name::$variant => ()),* };
        $(const _: () = assert!($name::$variant as i32 == $value);)*
    };
}

";

struct Layout {
    size: u64,
    alignment: u64,
}

/// The text of the assertions in C++ and in Rust.
pub fn assertions(items: &[ItemContainer]) -> Result<(String, String)> {
    let (mut cpp, mut rust) = (CPP_MACROS.to_string(), RUST_MACROS.to_string());
    for item in items {
        match item {
            ItemContainer::Struct(item) => {
                let (name, (Layout { size, .. }, offsets)) =
                    (&item.export_name, of_struct(item, items)?);
                writeln!(cpp, "SIZE({name}, {size});")?;
                write!(rust, "layout!({name}, {size}")?;
                for (field, offset) in item.fields.iter().zip(offsets) {
                    writeln!(cpp, "OFFSET({name}, {}, {offset});", field.name)?;
                    write!(rust, ", {}: {offset}", field.name)?;
                }
            }
            ItemContainer::Enum(item) => {
                write!(rust, "variants!({}", item.export_name)?;
                for (value, variant) in item.variants.iter().enumerate() {
                    write!(rust, ", {}: {value}", variant.name)?;
                }
            }
            _ => bail!("`{}` is no `repr(C)` struct or `repr(i32)` enum", item.deref().path()),
        }
        writeln!(rust, ");")?;
    }
    Ok((cpp, rust))
}

/// The layout, and the offset of each field.
fn of_struct(item: &Struct, items: &[ItemContainer]) -> Result<(Layout, Vec<u64>)> {
    let mut alignment = if let Some(ReprAlign::Align(bytes)) = item.alignment { bytes } else { 1 };
    let (mut end, mut offsets) = (0u64, Vec::new());
    for field in &item.fields {
        let field = of_type(&field.ty, items)?;
        let offset = end.next_multiple_of(field.alignment);
        offsets.push(offset);
        (end, alignment) = (offset + field.size, alignment.max(field.alignment));
    }
    Ok((Layout { size: end.next_multiple_of(alignment), alignment }, offsets))
}

fn of_type(ty: &Type, items: &[ItemContainer]) -> Result<Layout> {
    use PrimitiveType::{Float, Integer};
    let size = match ty {
        Type::Primitive(Float | Integer { kind: IntKind::B32, .. }) => 4,
        Type::Primitive(Integer { kind: IntKind::B64, .. }) => 8,
        Type::Path(path) => match items.iter().find(|item| item.deref().path() == path.path()) {
            Some(ItemContainer::Struct(item)) => return Ok(of_struct(item, items)?.0),
            Some(_) => 4,
            // `Const<T>`, `Mut<T>` and the driver's handles.
            None => 8,
        },
        Type::Array(element, len) => {
            let Layout { size, alignment } = of_type(element, items)?;
            return Ok(Layout { size: size * len.as_str().parse::<u64>()?, alignment });
        }
        _ => bail!("a field is {ty:?}; expected a number of 32 or 64 bits, a pointer or a struct"),
    };
    Ok(Layout { size, alignment: size })
}
