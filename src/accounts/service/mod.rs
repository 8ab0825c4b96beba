//! The look-up service: its answers are cached, and the load that clients can put on it is bounded.

mod budget;
mod cache;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures_util::FutureExt;
use futures_util::future::Shared;
use http::header::ACCEPT;
use http::{HeaderMap, HeaderValue, StatusCode};
use parking_lot::{Mutex, RwLock};
use serde_json::json;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::spawn_local;
use tokio::time::timeout;

use self::budget::{MissBudget, Payer};
use self::cache::{AccountReply, Answers};
use super::KeyDigest;
use super::draft::{KEY_EXPIRES, key_expiry};
use super::expectations::Expectations;
use super::fault::Fault;
use super::formats::FileFormat;
use super::key::first_known;
use super::metrics::METRICS;
use crate::config::LookupSettings;
use crate::counters::wall_clock;
use crate::net::Fetcher;
use crate::policy::request::{Account, AccountFault, Conflict};
use crate::telemetry::Throttle;

/// For keys that are known, and as many again for those that are not.
const QUESTIONS_AT_ONCE: usize = 32;
/// For keys that are not known, counting those that wait for their turn. The cache bounds the others.
const MAX_PENDING: usize = 4_096;
/// How long a request waits for an answer when it has an older one to go by.
const RENEWAL_WAIT: Duration = Duration::from_millis(500);

/// The service gave no answer, now or earlier.
#[derive(Clone, Copy, Debug)]
pub struct NoAnswer;

/// Why a question has no answer that can be used.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Unanswered {
    Failed,
    HeldBack,
}

type Answer = Result<Option<Account>, Unanswered>;
type Pending = Shared<oneshot::Receiver<Answer>>;

pub struct LookupService {
    settings: LookupSettings,
    expected: Arc<Expectations>,
    state: Arc<State>,
}

/// What outlasts a reload that keeps the URL.
struct State {
    answers: Answers,
    pending: Mutex<HashMap<KeyDigest, Pending>>,
    budget: Mutex<MissBudget>,
    known_turns: Semaphore,
    unknown_turns: Semaphore,
    warned: Throttle,
    last_error: Mutex<Option<String>>,
    /// The latest question about a key got no answer at all.
    is_down: AtomicBool,
    /// When answers were last forgotten. One that was on its way then may be as old as those.
    forgot: RwLock<Instant>,
}

impl LookupService {
    /// Fails if new rules spell a value otherwise than the service has lately.
    pub fn new(settings: LookupSettings, expected: Arc<Expectations>, previous: Option<&Self>) -> Result<Self, String> {
        let previous = previous.filter(|previous| previous.settings.url == settings.url);
        if let Some(previous) = previous.filter(|previous| !expected.spells_as(&previous.expected)) {
            let now = Instant::now();
            let is_fresh =
                |answer: &AccountReply| !answer.failed_to_renew() && !answer.needs_renewal(settings.cache, now);
            for account in previous.state.answers.known().filter(is_fresh).filter_map(|answer| answer.account) {
                expected.check_spellings_of(&account).map_err(|problem| format!("the accounts service: {problem}"))?;
            }
        }
        let state = match previous {
            Some(previous) => Arc::clone(&previous.state),
            None => Arc::new(State {
                answers: Answers::new(),
                pending: Mutex::default(),
                budget: MissBudget::new(Instant::now()).into(),
                known_turns: Semaphore::new(QUESTIONS_AT_ONCE),
                unknown_turns: Semaphore::new(QUESTIONS_AT_ONCE),
                warned: Throttle::new(),
                last_error: Mutex::default(),
                is_down: AtomicBool::new(false),
                forgot: Instant::now().into(),
            }),
        };
        Ok(Self { settings, expected, state })
    }

    /// The account of the first known key, if the cache can tell without a question.
    pub fn cached(
        &self,
        keys: impl Iterator<Item = Result<KeyDigest, Conflict>>,
    ) -> Option<Result<Account, AccountFault>> {
        let (now, mut is_sure) = (Instant::now(), true);
        let found = first_known(keys, |key| {
            let is_current = |answer: &AccountReply| {
                !answer.needs_renewal(self.settings.cache, now) && (!answer.failed_to_renew() || self.fits(answer))
            };
            let answer = self.state.answers.get(key).filter(is_current);
            is_sure &= answer.is_some();
            Ok(unless_expired(answer.and_then(|answer| answer.account)))
        });
        is_sure.then_some(found)
    }

    /// The account of the first known key. `address` is that of the client who sent them. An answer that takes past
    /// `deadline` is still cached.
    pub async fn look_up(
        self: &Arc<Self>,
        mut keys: Vec<Result<KeyDigest, Conflict>>,
        address: &[u8],
        deadline: Option<Instant>,
    ) -> Result<Account, AccountFault> {
        keys.dedup();
        let payer = self.state.budget.lock().payer(address);
        let time_left =
            || deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        let has_account = |key| self.state.answers.get(key).is_some_and(|answer| answer.account.is_some());
        let (mut fault, mut postponed) = (AccountFault::UnknownKey, Vec::new());
        for (index, key) in keys.iter().enumerate() {
            let (key, later) = (key.map_err(|Conflict| AccountFault::TwoKeys)?, &keys[index + 1..]);
            // A customer must not wait long for the word on a token that is probably not a key.
            let patience = match later.iter().flatten().any(has_account) {
                true if self.state.is_down.load(Relaxed) => Duration::ZERO,
                true => RENEWAL_WAIT,
                false => Duration::MAX,
            };
            match self.by_key(key, payer.sparing(!later.is_empty()), patience.min(time_left())).await {
                Ok(Some(account)) => return Ok(account),
                Ok(None) => {}
                Err(Unanswered::HeldBack) if !later.is_empty() => postponed.push(key),
                Err(_) => fault = AccountFault::Unavailable,
            }
        }
        for key in postponed {
            match self.by_key(key, payer, time_left()).await {
                Ok(Some(account)) => return Ok(account),
                Ok(None) => {}
                Err(_) => fault = AccountFault::Unavailable,
            }
        }
        Err(fault)
    }

    async fn by_key(self: &Arc<Self>, key: KeyDigest, payer: Payer, patience: Duration) -> Answer {
        let cached = self.state.answers.get(&key);
        let is_due = cached.as_ref().is_none_or(|answer| answer.needs_renewal(self.settings.cache, Instant::now()));
        let is_known = cached.as_ref().is_some_and(|answer| answer.account.is_some());
        let cached = cached.filter(|answer| self.fits(answer));
        let wait = patience.min(match &cached {
            Some(answer) if answer.failed_to_renew() => Duration::ZERO,
            Some(_) => RENEWAL_WAIT,
            None => self.settings.timeout,
        });
        let renewed = match is_due.then(|| self.pending(key, (!is_known).then_some(payer))) {
            Some(Ok(pending)) if !wait.is_zero() => timeout(wait, pending).await.ok().and_then(Result::ok),
            Some(Err(unanswered)) => Some(Err(unanswered)),
            Some(Ok(_)) | None => None,
        };
        match (renewed.unwrap_or(Err(Unanswered::Failed)), cached) {
            (Err(Unanswered::HeldBack), _) if payer.is_sparing && !is_known => Err(Unanswered::HeldBack),
            (Err(_), Some(cached)) => Ok(unless_expired(cached.account)),
            (answer, _) => answer.map(unless_expired),
        }
    }

    /// The rules may have changed since it was given.
    fn fits(&self, answer: &AccountReply) -> bool {
        answer.account.as_ref().is_none_or(|account| self.expected.check_spellings_of(account).is_ok())
    }

    pub fn forget(&self, is_meant: impl Fn(&str) -> bool) {
        *self.state.forgot.write() = Instant::now();
        self.state.answers.forget(is_meant);
    }

    /// Those that are cached, each once for every key.
    pub fn accounts(&self) -> impl Iterator<Item = Account> {
        self.state.answers.known().filter_map(|answer| answer.account)
    }

    /// Asks past the cache and the budget, and gives the answer even if the rules can't use it.
    pub async fn ask(&self, question: Lookup<'_>) -> Result<Option<Account>, NoAnswer> {
        let answer = question.ask(&self.settings).await;
        let account = answer.as_ref().ok().and_then(Option::as_ref);
        let misfit = account.and_then(|account| self.expected.check_spellings_of(account).err());
        self.count(match (&answer, &misfit) {
            (Err(_), _) | (_, Some(_)) => "error",
            (Ok(Some(_)), None) => "found",
            (Ok(None), None) => "unknown",
        });
        if matches!(question, Lookup::Key(_)) {
            *self.state.last_error.lock() = answer.as_ref().err().or(misfit.as_ref()).cloned();
            self.state.is_down.store(answer.is_err(), Relaxed);
        }
        if let Some(problem) = misfit {
            static THROTTLE: Throttle = Throttle::new();
            if let Some(suppressed) = THROTTLE.admit() {
                tracing::error!(suppressed, "an answer of the accounts service is not used: {problem}");
            }
        } else if let Some(Err(problem)) = account.map(|account| self.expected.check_account(account)) {
            self.warn(format_args!("a value from the accounts service is ignored: {problem}"));
        }
        answer.map_err(|error| {
            self.warn(format_args!("the accounts service failed, so only cached keys are known: {error}"));
            NoAnswer
        })
    }

    pub fn last_error(&self) -> Option<String> {
        self.state.last_error.lock().clone()
    }

    /// The one question about `key`, which is started if need be. `payer` pays for it if it finds no account.
    fn pending(self: &Arc<Self>, key: KeyDigest, payer: Option<Payer>) -> Result<Pending, Unanswered> {
        let mut pending = self.state.pending.lock();
        if let Some(running) = pending.get(&key) {
            return Ok(running.clone());
        } else if let Some(payer) = payer
            && (pending.len() >= MAX_PENDING || !self.state.budget.lock().has_room(payer, Instant::now()))
        {
            drop(pending);
            return Err(self.hold_back(payer));
        }
        let (reply, receiver) = oneshot::channel();
        let receiver = pending.entry(key).or_insert(receiver.shared()).clone();
        drop(pending);
        // A task of its own, since the request that started it may go away while others wait.
        let service = Arc::clone(self);
        spawn_local(async move {
            let answer = service.renew(key, payer).await;
            service.state.pending.lock().remove(&key);
            _ = reply.send(answer);
        });
        Ok(receiver)
    }

    async fn renew(&self, key: KeyDigest, payer: Option<Payer>) -> Answer {
        let State { answers, budget, known_turns, unknown_turns, .. } = &*self.state;
        let turns = if payer.is_some() { unknown_turns } else { known_turns };
        let Ok(_turn) = timeout(self.settings.timeout, turns.acquire()).await else {
            answers.note_failure(key);
            return Err(Unanswered::Failed);
        };
        if let Some(payer) = payer.filter(|&payer| !budget.lock().spend(payer, Instant::now())) {
            return Err(self.hold_back(payer));
        }
        let asked = Instant::now();
        let answer = self.ask(Lookup::Key(&key)).await.ok();
        if let (Some(payer), Some(Some(_))) = (payer, &answer) {
            budget.lock().refund(payer);
        }
        match answer {
            Some(Some(account)) if self.expected.check_spellings_of(&account).is_err() => {
                match answers.get(&key).filter(|last| last.account.is_some() && self.fits(last)) {
                    Some(_) => answers.note_failure(key),
                    None => answers.note_misfit(key, account),
                }
            }
            Some(account) => {
                let forgot = self.state.forgot.read();
                if *forgot <= asked {
                    answers.note_answer(key, account.clone());
                }
                return Ok(account);
            }
            None => answers.note_failure(key),
        }
        Err(Unanswered::Failed)
    }

    fn hold_back(&self, payer: Payer) -> Unanswered {
        self.count("held_back");
        if !payer.is_sparing {
            self.warn(format_args!("too many keys lead to no account, so some get 503 without a look-up"));
        }
        Unanswered::HeldBack
    }

    fn count(&self, result: &str) {
        METRICS.lookups.with_label_values(&[result]).inc();
    }

    fn warn(&self, message: std::fmt::Arguments) {
        if let Some(suppressed) = self.state.warned.admit() {
            // The rest of the URL may hold a secret.
            tracing::warn!(server = self.settings.url.host(), suppressed, "{message}");
        }
    }
}

const MAX_ANSWER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub enum Lookup<'a> {
    Key(&'a KeyDigest),
    Account(&'a str),
}

impl Lookup<'_> {
    /// Asks once, with no cache. A redirect is an error, since following it would send the credential elsewhere.
    pub async fn ask(self, service: &LookupSettings) -> Result<Option<Account>, String> {
        let body = match self {
            Self::Key(key) => json!({"key_sha256": key.to_string()}),
            Self::Account(id) => json!({"account": id}),
        };
        let mut headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static("application/json"))]);
        headers.extend(service.headers.fixed());
        let fetcher = Fetcher { time_limit: service.timeout, size_limit: MAX_ANSWER_BYTES, ca: service.ca.as_deref() };
        let response = fetcher.post(&service.url, "application/json", headers, body.to_string().into()).await?;
        match response.status() {
            StatusCode::OK => match account_in(response.body()) {
                Ok(account) => Ok(Some(account)),
                Err(fault) => Err(format!("the answer is not an account: {}", fault.problem)),
            },
            StatusCode::NOT_FOUND | StatusCode::GONE => Ok(None),
            other => Err(format!("the answer was {other}, not 200 or 404")),
        }
    }
}

/// An expired key keeps its account in an answer, so that an operator's look-up still knows it for a key.
pub(super) fn unless_expired(account: Option<Account>) -> Option<Account> {
    let ends = |account: &Account| key_expiry(account.column(KEY_EXPIRES)?).ok().flatten();
    account.filter(|account| ends(account).is_none_or(|ends| ends > wall_clock()))
}

fn account_in(json: &[u8]) -> Result<Account, Fault> {
    let (mut cells, mut rows) = (String::new(), 0);
    let draft = FileFormat::Json.read(json, &mut |draft, _| {
        rows += 1;
        draft.write_cells(&mut cells).map_err(|_| Fault::whole("its field account is missing, or is not one line"))
    })?;
    match rows {
        1 => draft.key_expiry().map(|_| Account::new(draft.names().into(), &cells)).map_err(Fault::whole),
        _ => Err(Fault::whole("expected one object with the field account")),
    }
}
