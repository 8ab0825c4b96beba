//! The last minutes of this gateway's traffic, so that the dashboard opens on what led up to now.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio::time::{MissedTickBehavior, interval};

use crate::telemetry::{Decision, Metrics};

const STEP: Duration = Duration::from_secs(2);
/// Ten minutes of steps, and the sample that they start from.
const SAMPLES: usize = 301;

#[derive(Default)]
pub struct Timeline(RefCell<VecDeque<Sample>>);

/// Running totals at one moment.
#[derive(Clone, Copy, Serialize)]
pub struct Sample {
    /// Milliseconds since 1970.
    time: i64,
    passed: u64,
    /// By a rule.
    refused: u64,
    /// The gateway's other answers of its own.
    failed: u64,
}

impl Timeline {
    /// Takes samples for as long as the current runtime runs.
    pub fn start(metrics: Arc<Metrics>) -> Rc<Self> {
        let timeline = Rc::new(Self::default());
        let sampled = timeline.clone();
        tokio::task::spawn_local(async move {
            let mut steps = interval(STEP);
            steps.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                steps.tick().await;
                sampled.sample(&metrics);
            }
        });
        timeline
    }

    pub fn samples(&self) -> Vec<Sample> {
        self.0.borrow().iter().copied().collect()
    }

    fn sample(&self, metrics: &Metrics) {
        let mut samples = self.0.borrow_mut();
        if samples.len() == SAMPLES {
            samples.pop_front();
        }
        samples.push_back(Sample {
            time: jiff::Timestamp::now().as_millisecond(),
            passed: metrics.total(Decision::Allowed) + metrics.total(Decision::Exempt),
            refused: metrics.total(Decision::Limited) + metrics.total(Decision::Blocked),
            failed: metrics.total(Decision::Unavailable) + metrics.total(Decision::Invalid),
        });
    }
}
