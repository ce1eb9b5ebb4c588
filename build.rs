//! Compiles `cuda/*/*.cu` when the `cuda` feature is on.

#[cfg(not(feature = "cuda"))]
fn main() {
    println!("cargo::rerun-if-changed=build.rs");
}

#[cfg(feature = "cuda")]
fn main() -> anyhow::Result<()> {
    // Neither clippy nor docs.rs links anything, and the latter has no nvcc.
    if cfg!(clippy) || std::env::var_os("DOCS_RS").is_some() { Ok(()) } else { kernels::build() }
}

/// candle builds its own kernels with cudaforge, so the same settings work for both.
#[cfg(feature = "cuda")]
mod kernels {
    use anyhow::{Context, Result, ensure};
    use cudaforge::{CudaToolkit, GpuArch, KernelBuilder, SourceSelector};
    use std::collections::BTreeSet;
    use std::path::{Path, PathBuf};
    use std::{env, fs, thread};

    const FLAGS: [&str; 4] = ["-std=c++17", "-O3", "--expt-relaxed-constexpr", "-Icuda"];
    /// The first release that has `__maxnreg__`.
    const OLDEST_TOOLKIT: (u32, u32) = (12, 4);

    pub fn build() -> Result<()> {
        println!("cargo::rerun-if-changed=cuda");
        check_toolkit()?;
        let (architecture, out_dir) = (&architecture()?, &PathBuf::from(env::var("OUT_DIR")?));
        let sources = SourceSelector::new().add_directory("cuda").resolve()?;
        thread::scope(|scope| {
            let compile = |source| scope.spawn(move || compile(source, architecture, out_dir));
            let jobs: Vec<_> = sources.iter().map(PathBuf::as_path).map(compile).collect();
            jobs.into_iter().try_for_each(|job| job.join().expect("a build thread panicked"))
        })?;
        println!("cargo::rustc-link-search=native={}", out_dir.display());
        println!("cargo::rustc-link-lib=dylib=cudart");
        println!("cargo::rustc-link-lib=dylib=cuda");
        if !env::var("TARGET")?.contains("msvc") {
            println!("cargo::rustc-link-lib=dylib=stdc++");
        }
        Ok(())
    }

    /// Makes an archive of one source, unless that and its own headers are unchanged.
    fn compile(source: &Path, architecture: &GpuArch, out_dir: &Path) -> Result<()> {
        let name = source.with_extension("").to_string_lossy().replace(['/', '\\'], "_");
        let mut headers = BTreeSet::new();
        add_headers(source, &mut headers)?;
        // Code for a target without a suffix also runs on newer chips, from its PTX.
        let ptx = format!("-gencode=arch=compute_{0},code=compute_{0}", architecture.base);
        KernelBuilder::new()
            .source_files([source])
            .watch(headers)
            .compute_cap_arch(&architecture.to_string())
            .args(FLAGS)
            .args(architecture.suffix.is_none().then_some(ptx))
            .args(cfg!(windows).then_some("-Xcompiler=/MD"))
            .out_dir(out_dir.join(&name))
            .build_lib(out_dir.join(format!("libcandle_fp8_{name}.a")))?;
        println!("cargo::rustc-link-lib=static=candle_fp8_{name}");
        Ok(())
    }

    fn add_headers(file: &Path, found: &mut BTreeSet<PathBuf>) -> Result<()> {
        let text = fs::read_to_string(file).with_context(|| file.display().to_string())?;
        for line in text.lines() {
            let name = line.strip_prefix("#include \"").and_then(|rest| rest.strip_suffix('"'));
            if let Some(header) = name.map(|name| Path::new("cuda").join(name))
                && found.insert(header.clone())
            {
                add_headers(&header, found)?;
            }
        }
        Ok(())
    }

    fn check_toolkit() -> Result<()> {
        let toolkit = CudaToolkit::detect().context(
            "the `cuda` feature needs nvcc: install the CUDA toolkit and put its `bin` on PATH",
        )?;
        let (nvcc, version) = (toolkit.nvcc_path.display(), toolkit.version.unwrap_or_default());
        let mut numbers = version.split('.').map(|number| number.parse().unwrap_or(0));
        let found = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
        let (major, minor) = OLDEST_TOOLKIT;
        ensure!(
            found >= OLDEST_TOOLKIT,
            "{nvcc} is of CUDA `{version}`; expected CUDA {major}.{minor} or newer"
        );
        Ok(())
    }

    /// From `CUDA_COMPUTE_CAP`, or else from `nvidia-smi`. 90 becomes 90a, which has `wgmma`.
    fn architecture() -> Result<GpuArch> {
        let architecture = cudaforge::detect_compute_cap().context(
            "set CUDA_COMPUTE_CAP to the GPU's compute capability, such as 90, 90a or sm_120",
        )?;
        ensure!(
            architecture.base >= 80,
            "compute capability {architecture} is too old; expected 80 or newer"
        );
        Ok(architecture)
    }
}
