//! `cuda/abi.h` and `src/cuda/abi.rs` must declare the same. This reads both, and so needs no GPU.

use anyhow::{Context, Result};
use fancy_regex::Regex;
use std::collections::BTreeMap;

/// For each name, a constant's value, an enum's variants or a struct's `field: type` in order.
type Declarations = BTreeMap<String, Vec<String>>;

/// The two groups of each match of `pattern` in `text`.
fn pairs<'a>(pattern: &str, text: &'a str) -> Result<Vec<(&'a str, &'a str)>> {
    let pattern = Regex::new(pattern)?;
    let pair = |found: fancy_regex::Captures<'a, str>| {
        Some((found.get(1)?.as_str(), found.get(2)?.as_str()))
    };
    pattern.captures_iter(text).map(|found| pair(found?).context("a group is missing")).collect()
}

fn without_comments(path: &str) -> Result<String> {
    let text = std::fs::read_to_string(path)?;
    Ok(text.lines().filter_map(|line| line.split("//").next()).collect::<Vec<_>>().join(" "))
}

fn items(list: &str, separator: char) -> impl Iterator<Item = &str> {
    list.split(separator).map(str::trim).filter(|item| !item.is_empty())
}

/// One C++ declaration, such as `int rows, cols`, in Rust's words.
fn fields_of(declaration: &str) -> Result<Vec<String>> {
    let parts = pairs(r"^((?:const )?[\w*]+) (.+)$", declaration)?;
    let &(kind, names) = parts.first().with_context(|| format!("`{declaration}` is no field"))?;
    let kind = match kind {
        "int" => "i32",
        "int64_t" => "i64",
        "uint64_t" => "u64",
        "float" => "f32",
        "cudaStream_t" => "CUstream",
        "cudaGraphNode_t" => "CUgraphNode",
        _ if kind.ends_with('*') => "Pointer",
        _ => kind,
    };
    let field = |name| format!("{}: {kind}", if name == "type" { "kind" } else { name });
    Ok(items(names, ',').map(field).collect())
}

fn in_cuda() -> Result<Declarations> {
    let (text, mut all) = (without_comments("cuda/abi.h")?, Declarations::new());
    for (name, value) in pairs(r"constexpr int k(\w+) = (\d+);", &text)? {
        all.insert(name.to_uppercase(), vec![value.into()]);
    }
    for (name, variants) in pairs(r"enum class (\w+) : int \{(.*?)\}", &text)? {
        all.insert(name.into(), items(variants, ',').map(String::from).collect());
    }
    for (name, body) in pairs(r"struct (\w+) \{(.*?)\}", &text)? {
        let fields = items(body, ';').map(fields_of).collect::<Result<Vec<_>>>()?;
        all.insert(name.into(), fields.concat());
    }
    // Rust knows only the size of a tile, which is its alignment.
    for (bytes, _) in pairs(r"struct alignas\((\d+)\) (Tile)", &text)? {
        all.insert("TILEBYTES".into(), vec![bytes.into()]);
    }
    Ok(all)
}

fn in_rust() -> Result<Declarations> {
    let text = without_comments("src/cuda/abi.rs")?.replace("#[default]", "").replace("pub ", "");
    let mut all = Declarations::new();
    for (name, value) in pairs(r"const (\w+): usize = (\d+);", &text)? {
        all.insert(name.replace('_', ""), vec![value.into()]);
    }
    for (name, body) in pairs(r"#\[repr\((?:C|i32)\)\][^{]* (\w+) \{(.*?)\}", &text)? {
        all.insert(name.into(), items(body, ',').map(String::from).collect());
    }
    Ok(all)
}

#[test]
fn rust_and_cuda_declare_the_same_arguments() -> Result<()> {
    let (cuda, rust) = (in_cuda()?, in_rust()?);
    assert_eq!(cuda["Gate"], ["kind: GateKind", "parameter: f32"]);
    for name in cuda.keys().chain(rust.keys()) {
        assert_eq!(cuda.get(name), rust.get(name), "{name} differs: CUDA is on the left");
    }
    Ok(())
}
