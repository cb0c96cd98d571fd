//! Prints measurements beside their baselines and targets.

/// A bound on a figure, or on ours divided by a baseline's.
#[derive(Clone, Copy)]
pub enum Target {
    /// No more than this.
    AtMost(f64),
    /// No less than this.
    AtLeast(f64),
}

/// Prints each row as it comes, and counts the targets that are missed.
pub struct Table {
    missed: usize,
}

impl Table {
    /// Prints the heading.
    pub fn start() -> Self {
        Self::print(["work", "baseline", "unit", "ours", "theirs", "ratio", "target"]);
        Self { missed: 0 }
    }

    /// How many rows have missed their targets.
    pub fn missed(&self) -> usize {
        self.missed
    }

    /// Our figure beside a baseline's. The target bounds their ratio.
    pub fn row(
        &mut self,
        work: &str,
        baseline: &str,
        unit: &str,
        [ours, theirs]: [f64; 2],
        target: Option<Target>,
    ) {
        let ratio = ours / theirs;
        let verdict = self.judge(ratio, target);
        let [ours, theirs] = [ours, theirs].map(|figure| format!("{figure:.3}"));
        Self::print([work, baseline, unit, &ours, &theirs, &format!("{ratio:.2}"), &verdict]);
    }

    /// A figure with no baseline. The target bounds the figure itself.
    pub fn figure(&mut self, work: &str, unit: &str, ours: f64, target: Option<Target>) {
        let verdict = self.judge(ours, target);
        Self::print([work, "", unit, &format!("{ours:.3}"), "", "", &verdict]);
    }

    fn judge(&mut self, value: f64, target: Option<Target>) -> String {
        let (bound, met) = match target {
            Some(Target::AtMost(most)) => (format!("<= {most}"), value <= most),
            Some(Target::AtLeast(least)) => (format!(">= {least}"), value >= least),
            None => (String::new(), true),
        };
        self.missed += usize::from(!met);
        if met { bound } else { bound + " MISSED" }
    }

    fn print([work, baseline, unit, ours, theirs, ratio, target]: [&str; 7]) {
        let line =
            format!("{work:<50} {baseline:<24}{unit:<5}{ours:>12}{theirs:>12}{ratio:>8}  {target}");
        println!("{}", line.trim_end());
    }
}

/// A size in whole KiB or MiB.
pub fn size_name(bytes: usize) -> String {
    if bytes < 1 << 20 { format!("{} KiB", bytes >> 10) } else { format!("{} MiB", bytes >> 20) }
}
