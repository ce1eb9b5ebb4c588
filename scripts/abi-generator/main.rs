//! Generates the C++ side of the kernel ABI from `src/cuda/abi`. Run it by `scripts/generate-abi`.

mod layout;

use anyhow::{Result, ensure};
use cbindgen::{Bindings, Builder, Config, DocumentationStyle};
use heck::ToUpperCamelCase;
use std::fs;
use std::path::Path;

const NOTICE: &str = "// Generated from src/cuda/abi by scripts/generate-abi. Do not edit.";
const POINTERS: &str =
    "\ntemplate <class T>\nusing Const = const T*;\ntemplate <class T>\nusing Mut = T*;";

fn main() -> Result<()> {
    let modules = fs::read_to_string("src/cuda/abi/mod.rs")?;
    let modules: Vec<_> = names_after("mod ", &modules).filter(|&name| name != "layout").collect();
    let (mut files, mut items) = (Vec::new(), Vec::new());
    for module in &modules {
        let (bindings, mut header) = (bindings(module, &modules)?, Vec::new());
        bindings.write(&mut header);
        // Rust sizes things in `usize`, and the kernels index in `int`.
        let header = String::from_utf8(header)?.replace("static const uintptr_t", "int");
        files.push((format!("cuda/abi/{module}.h"), header));
        items.extend(bindings.items);
    }
    let includes: String =
        modules.iter().map(|name| format!("#include \"abi/{name}.h\"\n")).collect();
    let (cpp, rust) = layout::assertions(&items)?;
    files.push(("cuda/abi/layout.cu".into(), format!("{NOTICE}\n{includes}{cpp}")));
    files.push(("src/cuda/abi/layout.rs".into(), format!("{NOTICE}\n{rust}")));

    let only_checks = std::env::args().any(|argument| argument == "--check");
    for (path, text) in files {
        if fs::read_to_string(&path).ok().as_ref() != Some(&text) {
            ensure!(!only_checks, "{path} is out of date; run scripts/generate-abi");
            fs::write(path, text)?;
        }
    }
    Ok(())
}

/// One header for each module, so that a change to one kernel's arguments rebuilds few others.
fn bindings(module: &str, modules: &[&str]) -> Result<Bindings> {
    let path = Path::new("src/cuda/abi").join(module).with_extension("rs");
    let source = fs::read_to_string(&path)?;
    let imports = names_after("use super::", &source).filter(|name| modules.contains(name));
    let mut config = Config::default();
    config.header = Some(NOTICE.into());
    config.pragma_once = true;
    config.no_includes = true;
    config.sys_includes = ["cuda.h", "cuda_runtime.h", "cstdint"].map(String::from).into();
    config.includes = imports.map(|name| format!("abi/{name}.h")).collect();
    config.after_includes = (module == "common").then(|| POINTERS.into());
    config.documentation_style = DocumentationStyle::C99;
    config.layout.aligned_n = Some("alignas".into());
    let types = names_after("pub struct ", &source).chain(names_after("pub enum ", &source));
    config.export.include = types.map(String::from).collect();
    let constants = names_after("pub const ", &source);
    config.export.rename = constants
        .map(|name| (name.into(), format!("k{}", name.to_upper_camel_case())))
        .chain([("Status".into(), "cudaError_t".into())])
        .collect();
    Ok(Builder::new().with_config(config).with_src(path).generate()?)
}

/// The identifier after `prefix`, for each line that starts with it.
fn names_after<'a>(prefix: &'a str, source: &'a str) -> impl Iterator<Item = &'a str> {
    let rests = source.lines().filter_map(move |line| line.strip_prefix(prefix));
    rests.filter_map(|rest| rest.split(|c: char| !c.is_alphanumeric() && c != '_').next())
}
