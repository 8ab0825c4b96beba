//! One scrape of `/metrics`.

pub struct Metrics {
    pub text: String,
}

impl Metrics {
    pub fn series(&self) -> impl Iterator<Item = (&str, f64)> {
        let samples = self.text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.rsplit_once(' '));
        samples.map(|(series, value)| (series, value.parse().unwrap()))
    }

    /// The sum of the series that `name` or `name{label="value",…}` selects, if there are any.
    pub fn get(&self, selector: &str) -> Option<f64> {
        let (name, labels) = split(selector);
        let selected = self.series().filter(|(series, _)| {
            let (its_name, its_labels) = split(series);
            its_name == name && labels.iter().all(|label| its_labels.contains(label))
        });
        selected.map(|(_, value)| value).reduce(|sum, value| sum + value)
    }

    /// Like `get`, for series that must exist.
    #[track_caller]
    pub fn sum(&self, selector: &str) -> f64 {
        self.get(selector).unwrap_or_else(|| panic!("no series is {selector}:\n{}", self.text))
    }
}

fn split(series: &str) -> (&str, Vec<&str>) {
    match series.trim_end_matches('}').split_once('{') {
        Some((name, labels)) => (name, labels.split(',').map(str::trim).collect()),
        None => (series, vec![]),
    }
}
