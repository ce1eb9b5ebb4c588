//! Prints each result as it is measured, and keeps the JSON file up to date.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use std::path::PathBuf;

pub struct Report {
    path: Option<PathBuf>,
    json: Value,
    cases: usize,
    failures: usize,
}

impl Report {
    pub fn new(path: Option<PathBuf>) -> Self {
        Self { path, json: json!({ "cases": {} }), cases: 0, failures: 0 }
    }

    /// A fact about the whole run, such as the device's name.
    pub fn note(&mut self, key: &str, value: impl Into<Value>) {
        self.json[key] = value.into();
        println!("{key}: {}", self.json[key]);
    }

    /// The named figures of one case, or the reason why it has none.
    pub fn record(&mut self, case: &str, figures: Result<Vec<(&str, f64)>>) {
        match figures.and_then(|figures| self.add(case, &figures)) {
            Ok(()) => self.cases += 1,
            Err(error) => {
                println!("{case} FAILED: {error:#}");
                self.failures += 1;
            }
        }
    }

    fn add(&mut self, case: &str, figures: &[(&str, f64)]) -> Result<()> {
        let mut line = format!("{case:<44}");
        for &(name, value) in figures {
            let decimals = if value < 1. { 4 } else { 2 };
            let text = format!("{value:.decimals$}");
            line += &format!("  {name} {text:<8}");
            self.json["cases"][case][name] = json!(text.parse::<f64>()?);
        }
        println!("{}", line.trim_end());
        let Some(path) = &self.path else { return Ok(()) };
        std::fs::write(path, format!("{:#}\n", self.json))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn finish(self) -> Result<()> {
        ensure!(self.failures == 0, "{} cases failed", self.failures);
        ensure!(self.cases > 0, "no case matches the regex");
        Ok(())
    }
}
