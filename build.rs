//! Compiles `cuda/*.cu` when the `cuda` feature is on.

#[cfg(not(feature = "cuda"))]
fn main() {
    println!("cargo::rerun-if-changed=build.rs");
}

#[cfg(feature = "cuda")]
fn main() -> anyhow::Result<()> {
    // docs.rs has no nvcc, and links nothing.
    if std::env::var_os("DOCS_RS").is_some() { Ok(()) } else { kernels::build() }
}

#[cfg(feature = "cuda")]
mod kernels {
    use anyhow::{Context, Result, ensure};
    use std::collections::BTreeSet;
    use std::path::{Path, PathBuf};
    use std::process::Command;
    use std::{env, fs, thread};

    const FLAGS: [&str; 4] = ["-std=c++17", "-O3", "--expt-relaxed-constexpr", PORTABLE_CODE];
    const PORTABLE_CODE: &str = if cfg!(windows) { "-Xcompiler=/MD" } else { "-Xcompiler=-fPIC" };
    /// `wgmma` is in sm_90a, which a numeric compute capability cannot name.
    const HOPPER: &str = "-gencode=arch=compute_90a,code=sm_90a";

    pub fn build() -> Result<()> {
        println!("cargo::rerun-if-changed=cuda");
        println!("cargo::rerun-if-env-changed=CUDA_COMPUTE_CAP");
        Command::new("nvcc").arg("--version").output().context(
            "the `cuda` feature needs nvcc: install the CUDA toolkit and put its `bin` on PATH",
        )?;
        let capability = compute_capability()?;
        let out_dir = PathBuf::from(env::var("OUT_DIR")?);

        // One archive for each source, so that an edit rebuilds little.
        let mut archives = Vec::new();
        for entry in fs::read_dir("cuda")? {
            let source = entry?.path();
            if source.extension().is_some_and(|extension| extension == "cu") {
                let stem = source.file_stem().unwrap_or_default().to_string_lossy();
                let name = format!("candle_fp8_{stem}_sm{capability}");
                println!("cargo::rustc-link-lib=static={name}");
                archives
                    .push((builder(&source, capability)?, out_dir.join(format!("lib{name}.a"))));
            }
        }
        thread::scope(|scope| {
            for (builder, archive) in archives {
                scope.spawn(move || builder.build_lib(archive));
            }
        });
        println!("cargo::rustc-link-search=native={}", out_dir.display());
        println!("cargo::rustc-link-lib=dylib=cudart");
        println!("cargo::rustc-link-lib=dylib=cuda");
        if !env::var("TARGET")?.contains("msvc") {
            println!("cargo::rustc-link-lib=dylib=stdc++");
        }
        Ok(())
    }

    fn builder(source: &Path, capability: usize) -> Result<bindgen_cuda::Builder> {
        let mut inputs = BTreeSet::from([PathBuf::from("build.rs")]);
        add_headers(source, &mut inputs)?;
        let for_hopper = capability == 90 && inputs.contains(Path::new("cuda/hopper.cuh"));
        let builder = bindgen_cuda::Builder::default()
            .compute_cap(capability)
            .kernel_paths(vec![source])
            .watch(inputs);
        Ok(FLAGS
            .into_iter()
            .chain(for_hopper.then_some(HOPPER))
            .fold(builder, |b, flag| b.arg(flag)))
    }

    fn add_headers(file: &Path, found: &mut BTreeSet<PathBuf>) -> Result<()> {
        for line in fs::read_to_string(file)?.lines() {
            let name = line.strip_prefix("#include \"").and_then(|rest| rest.strip_suffix('"'));
            if let Some(header) = name.map(|name| Path::new("cuda").join(name))
                && found.insert(header.clone())
            {
                add_headers(&header, found)?;
            }
        }
        Ok(())
    }

    fn compute_capability() -> Result<usize> {
        const ADVICE: &str = "set CUDA_COMPUTE_CAP to the GPU's compute capability, such as 90";
        let text = env::var("CUDA_COMPUTE_CAP").or_else(|_| {
            Command::new("nvidia-smi")
                .args(["--query-gpu=compute_cap", "--format=csv,noheader"])
                .output()
                .map(|output| String::from_utf8_lossy(&output.stdout).replace('.', ""))
                .with_context(|| format!("there is no nvidia-smi to ask: {ADVICE}"))
        })?;
        let first = text.lines().next().unwrap_or_default().trim();
        let capability = first.parse().with_context(|| format!("got `{first}`: {ADVICE}"))?;
        ensure!(
            capability >= 80,
            "compute capability {capability} is too old; expected 80 or newer"
        );
        Ok(capability)
    }
}
