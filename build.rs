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

#[cfg(feature = "cuda")]
mod kernels {
    use anyhow::{Context, Result, ensure};
    use rayon::prelude::*;
    use std::collections::BTreeSet;
    use std::path::{Path, PathBuf};
    use std::process::Command;
    use std::{env, fs};

    const FLAGS: [&str; 5] = ["-std=c++17", "-O3", "--expt-relaxed-constexpr", "-Icuda", HOST_FLAG];
    const HOST_FLAG: &str = if cfg!(windows) { "-Xcompiler=/MD" } else { "-Xcompiler=-fPIC" };
    /// The first release that has `__maxnreg__`.
    const OLDEST_TOOLKIT: (u32, u32) = (12, 4);

    pub fn build() -> Result<()> {
        println!("cargo::rerun-if-changed=cuda");
        println!("cargo::rerun-if-env-changed=NVCC_CCBIN");
        check_toolkit()?;
        let (target, out_dir) = (Target::detect()?, PathBuf::from(env::var("OUT_DIR")?));
        // bindgen_cuda reads this variable too, and takes only a number.
        // SAFETY: no other thread has been started.
        unsafe { env::set_var("CUDA_COMPUTE_CAP", target.capability.to_string()) };

        // One archive for each source, so that an edit rebuilds little.
        let mut archives = Vec::new();
        for source in glob::glob("cuda/*/*.cu")? {
            let source = source?;
            let stem = source.with_extension("").to_string_lossy().replace(['/', '\\'], "_");
            let name = format!("candle_fp8_{stem}_sm{}", target.name());
            println!("cargo::rustc-link-lib=static={name}");
            archives.push((builder(&source, &target)?, out_dir.join(format!("lib{name}.a"))));
        }
        archives.into_par_iter().with_max_len(1).for_each(|(builder, to)| builder.build_lib(to));
        println!("cargo::rustc-link-search=native={}", out_dir.display());
        println!("cargo::rustc-link-lib=dylib=cudart");
        println!("cargo::rustc-link-lib=dylib=cuda");
        if !env::var("TARGET")?.contains("msvc") {
            println!("cargo::rustc-link-lib=dylib=stdc++");
        }
        Ok(())
    }

    /// It compiles `source` unless that, its headers and this script are older than its archive.
    fn builder(source: &Path, target: &Target) -> Result<bindgen_cuda::Builder> {
        let mut inputs = BTreeSet::from([PathBuf::from("build.rs")]);
        add_headers(source, &mut inputs)?;
        let builder = bindgen_cuda::Builder::default().kernel_paths(vec![source]).watch(inputs);
        Ok(FLAGS.into_iter().chain(target.flags()).fold(builder, bindgen_cuda::Builder::arg))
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

    fn output_of(program: &str, args: &[&str]) -> Result<String> {
        let output = Command::new(program).args(args).output();
        Ok(String::from_utf8(output.with_context(|| format!("running {program}"))?.stdout)?)
    }

    fn check_toolkit() -> Result<()> {
        let text = output_of("nvcc", &["--version"]).context(
            "the `cuda` feature needs nvcc: install the CUDA toolkit and put its `bin` on PATH",
        )?;
        let version = text.split("release ").nth(1).and_then(|rest| rest.split(',').next());
        let version = version.unwrap_or_default();
        let mut numbers = version.split('.').map(|number| number.parse().unwrap_or(0));
        let found = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
        let (major, minor) = OLDEST_TOOLKIT;
        ensure!(
            found >= OLDEST_TOOLKIT,
            "nvcc is of CUDA `{version}`; expected CUDA {major}.{minor} or newer"
        );
        Ok(())
    }

    /// What candle's own kernels are compiled for, such as 86, 90a or 121f.
    struct Target {
        capability: usize,
        suffix: Option<char>,
    }

    impl Target {
        /// From `CUDA_COMPUTE_CAP`, or else from `nvidia-smi`. 90 becomes 90a, which has `wgmma`.
        fn detect() -> Result<Self> {
            const ADVICE: &str =
                "set CUDA_COMPUTE_CAP to the GPU's compute capability, such as 90, 90a or sm_120";
            let query = ["--query-gpu=compute_cap", "--format=csv,noheader"];
            let text = env::var("CUDA_COMPUTE_CAP").or_else(|_| output_of("nvidia-smi", &query));
            let text = text.context(ADVICE)?.to_lowercase();
            let name = text.lines().next().unwrap_or_default().trim();
            let number = name.trim_start_matches("sm_").trim_end_matches(['a', 'f']);
            let capability: usize = (number.replace('.', "").parse())
                .with_context(|| format!("got `{name}`: {ADVICE}"))?;
            ensure!(capability >= 80, "compute capability {name} is too old; expected 80 or newer");
            let suffix = name.chars().last().filter(char::is_ascii_alphabetic);
            let usual = (capability >= 90).then_some(if capability > 120 { 'f' } else { 'a' });
            Ok(Self { capability, suffix: suffix.or(usual) })
        }

        fn name(&self) -> String {
            self.capability.to_string().chars().chain(self.suffix).collect()
        }

        /// bindgen_cuda names the target by its number, which also gives PTX for newer chips. It
        /// cannot name a suffix, but nvcc takes the last target that it is given.
        fn flags(&self) -> Vec<&'static str> {
            let flags = ["--gpu-architecture=compute_", "--gpu-code=sm_"];
            let named = |flag| &*format!("{flag}{}", self.name()).leak();
            if self.suffix.is_some() { flags.map(named).to_vec() } else { Vec::new() }
        }
    }
}
