//! Settles a ticket once, however often and wherever that is tried.
//!
//! Each attempt has a token, and makes a claim in the same step as it charges. An attempt that gets no answer is made
//! again with its token, and so learns whether it was the one that charged.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use prost::Message;

use super::ticket::{ClaimKeeper, Ticket};
use super::verdict::{Ending, Paid, ResponseStatus};
use crate::books::ClaimId;
use crate::counters::bookkeeping::{AttemptId, LateUsage, Split};
use crate::counters::operation::{CounterUpdate, CounterUpdates, HoldId, Operation};
use crate::counters::session::Session;
use crate::counters::stamp::Detail;
use crate::policy::algorithm::{Algorithm, HOUR, Limit, Millis, Window};
use crate::policy::{Allowance, Charge, ClientId, Mode, Terms, Tier};

/// How long after its lifetime a ticket can still be settled.
const LATEST_SETTLEMENT: Millis = HOUR;
/// How much longer than that its claim lasts. It covers clocks that disagree.
const GRACE: Millis = 60_000;
const RETRY_EVERY: Duration = Duration::from_millis(500);
const RETRIES_AT_ONCE: usize = 256;

/// What became of a [`Ticket`].
#[derive(Debug)]
pub enum Settlement<'a> {
    /// With the costs that were held. The others were reported when the request was decided.
    Settled(Vec<Paid<'a>>),
    AlreadySettled,
    /// It is too late to tell whether it has been settled, so nothing is charged.
    Lapsed,
    /// No answer came. The gateway goes on trying.
    Unconfirmed,
}

struct NoAnswer {
    may_have_run: bool,
}

/// An attempt as it waits in the outbox. It is a stored format.
#[derive(Message)]
struct SavedAttempt {
    #[prost(string, tag = "1")]
    ticket: String,
    #[prost(uint32, tag = "2")]
    status: u32,
    #[prost(uint64, optional, tag = "3")]
    cost: Option<u64>,
    #[prost(uint64, tag = "4")]
    time: Millis,
}

fn ending(status: u16, cost: Option<u64>) -> Ending {
    Ending {
        stated: BTreeMap::from_iter(cost.map(|cost| (None, cost))),
        ..Ending::of(ResponseStatus::Answered(status))
    }
}

pub(super) async fn settle<'a>(
    session: &Session,
    ticket: &'a Ticket,
    status: u16,
    cost: Option<u64>,
) -> Settlement<'a> {
    let (token, unsettled) = (HoldId::random().0, &session.books().unsettled);
    let NoAnswer { may_have_run } = match attempt(session, ticket, &ending(status, cost), token).await {
        Ok(settlement) => return settlement,
        Err(no_answer) => no_answer,
    };
    let is_first = !unsettled.has_attempt_at(ticket.hold.0);
    if is_first || may_have_run {
        let saved = SavedAttempt { ticket: ticket.to_string(), status: status.into(), cost, time: session.now() };
        unsettled.keep((ticket.hold.0, token), saved.encode_to_vec()).await;
    }
    if is_first {
        let updates: CounterUpdates =
            counted(ticket).map(|(at, charge)| ending(status, cost).settling(*at, charge)).collect();
        session.settle_on_share(ticket.hold, &updates).await;
    }
    Settlement::Unconfirmed
}

/// Never ends.
pub(super) async fn keep_retrying(session: &Session) {
    let unsettled = &session.books().unsettled;
    loop {
        tokio::time::sleep(RETRY_EVERY).await;
        let mut attempts = unsettled.next(None, RETRIES_AT_ONCE);
        while let Some(&(last, _)) = attempts.last() {
            let read = |(id, saved): &(AttemptId, Vec<u8>)| {
                let saved = SavedAttempt::decode(&saved[..]).ok()?;
                Some((*id, saved.ticket.parse::<Ticket>().ok()?, saved))
            };
            let readable: Vec<_> = attempts.iter().filter_map(read).collect();
            let retry = async |(id @ (_, token), ticket, saved): &'_ (AttemptId, Ticket, SavedAttempt)| {
                let settled = attempt(session, ticket, &ending(saved.status as u16, saved.cost), *token).await.ok()?;
                // First, so that no restart tells the usage records again.
                unsettled.forget(&[*id]).await;
                report(session, ticket, &settled, saved);
                Some(())
            };
            join_all(readable.iter().map(retry)).await;
            attempts = unsettled.next(Some(last), RETRIES_AT_ONCE);
        }
    }
}

fn report(
    session: &Session,
    ticket: &Ticket,
    settlement: &Settlement,
    &SavedAttempt { status, time, .. }: &SavedAttempt,
) {
    match settlement {
        Settlement::Settled(paid) => {
            let (books, note) = (session.books(), &*String::from_utf8_lossy(ticket.note()));
            books.report(LateUsage { note, time, status: Some(status as u16), ..LateUsage::default() });
            for &Paid { charge, units, credits, overage } in paid {
                let (rule, is_money) = (&*charge.tier.rule, charge.unit().is_money());
                books.report(LateUsage { note, time, rule, units, credits, overage, is_money, status: None });
            }
        }
        Settlement::Lapsed => {
            tracing::error!(hold = ticket.hold.0, "gave up on a hold that could not be settled for an hour")
        }
        Settlement::AlreadySettled | Settlement::Unconfirmed => {}
    }
}

fn counted(ticket: &Ticket) -> impl Iterator<Item = &(usize, Charge)> {
    ticket.charges.iter().filter(|(_, charge)| charge.mode != Mode::Unlimited)
}

async fn attempt<'a>(
    session: &Session,
    ticket: &'a Ticket,
    ending: &Ending,
    token: u64,
) -> Result<Settlement<'a>, NoAnswer> {
    let is_earlier = ticket.keeper == ClaimKeeper::EarlierRelease;
    let left = ticket
        .lapses()
        .saturating_add(if is_earlier { GRACE } else { LATEST_SETTLEMENT })
        .saturating_sub(session.now());
    if left == 0 {
        return Ok(Settlement::Lapsed);
    } else if is_earlier && was_settled_by_earlier_release(session, ticket).await? {
        return Ok(Settlement::AlreadySettled);
    }

    let updates: CounterUpdates =
        counted(ticket).map(|(position, charge)| ending.settling(*position, charge)).collect();
    let life = left.min(2 * LATEST_SETTLEMENT) + GRACE;
    let claimed = if ticket.keeper == ClaimKeeper::Database && session.books().has_database() {
        claim_in_database(session, ticket, &updates, token, life).await?
    } else {
        claim_in_store(session, ticket, &updates, token, life).await?
    };
    if !claimed.is_first && claimed.splits.is_empty() {
        return Ok(Settlement::AlreadySettled);
    }
    let paid =
        ticket.charges.iter().filter(|(_, charge)| !charge.tier.is_concurrency()).filter_map(|(position, charge)| {
            let uncounted = (claimed.is_first && charge.mode == Mode::Unlimited).then(Split::default);
            let Split { credits, overage } = claimed.splits.get(&(*position as u32)).copied().or(uncounted)?;
            Some(Paid { charge, units: ending.cost(charge), credits, overage })
        });
    Ok(Settlement::Settled(paid.collect()))
}

/// What an attempt has charged. On a Cluster, two attempts may each have charged a part.
#[derive(Default)]
struct Claimed {
    /// Whether it is the one to report what no counter has.
    is_first: bool,
    /// By position.
    splits: BTreeMap<u32, Split>,
}

async fn claim_in_database(
    session: &Session,
    ticket: &Ticket,
    updates: &[CounterUpdate],
    token: u64,
    life: Millis,
) -> Result<Claimed, NoAnswer> {
    // The database can't tell what a short limit would cover, unless that is nothing.
    let is_for_books = |CounterUpdate { tier, .. }: &CounterUpdate| {
        (tier.is_lasting() || (tier.allowance.capacity() == 0 && !tier.is_concurrency()))
            && !session.books().is_apart(tier)
    };
    let (lasting, short): (CounterUpdates, CounterUpdates) = updates.iter().cloned().partition(is_for_books);
    if !session.clerk().can_reach_database() {
        return Err(NoAnswer { may_have_run: false });
    }
    let settled = session.clerk().settle_in_database(&lasting, ClaimId(stands_for(ticket).0), token, life).await;
    let Some(splits) = settled.map_err(|_| NoAnswer { may_have_run: true })? else {
        session.release_from_share(ticket.hold, updates);
        return Ok(Claimed::default());
    };
    session.settle_on_share(ticket.hold, &lasting).await;
    let rest: CounterUpdates = short.iter().cloned().chain(lasting.iter().map(CounterUpdate::released)).collect();
    let standings = session.settle(ticket.hold, &rest).await;
    session.clerk().post_now(&short).await;
    let of_short = standings.into_iter().zip(&short).map(|(standing, update)| {
        let (credits, overage) = standing.map_or((0, 0), |standing| standing.certain_split());
        (update.position, Split { credits, overage })
    });
    Ok(Claimed { is_first: true, splits: lasting.iter().map(|it| it.position).zip(splits).chain(of_short).collect() })
}

async fn claim_in_store(
    session: &Session,
    ticket: &Ticket,
    updates: &[CounterUpdate],
    token: u64,
    life: Millis,
) -> Result<Claimed, NoAnswer> {
    let (permits, mut costs): (CounterUpdates, CounterUpdates) =
        updates.iter().cloned().partition(CounterUpdate::is_permit);
    if costs.is_empty() && !ticket.note.is_empty() {
        costs.push(CounterUpdate { position: u32::MAX, ..on_ticket(ticket) });
    }
    let claim = Arc::new(Detail::Claim { token, life });
    costs.iter_mut().for_each(|update| update.detail = Some(claim.clone()));
    let settled = session.settle_once(ticket.hold, &costs).await;
    if !permits.is_empty() {
        session.settle(ticket.hold, &permits).await;
    }
    let standings = settled.map_err(|failure| NoAnswer { may_have_run: failure.may_have_run })?;
    session.release_from_share(ticket.hold, updates);
    let own = costs.iter().zip(standings.iter().flatten()).filter(|(_, standing)| standing.refusal.is_none());
    let splits = own.map(|(update, standing)| {
        let (credits, overage) = standing.certain_split();
        (update.position, Split { credits, overage })
    });
    let splits: BTreeMap<_, _> = splits.collect();
    Ok(Claimed { is_first: costs.first().is_none_or(|first| splits.contains_key(&first.position)), splits })
}

fn stands_for(ticket: &Ticket) -> ClientId {
    ClientId::of([("hold", ticket.hold.0.to_be_bytes()), ("issued", ticket.issued.to_be_bytes())])
}

/// An update on a counter of the ticket's own. An earlier release filled that when it settled the ticket.
fn on_ticket(ticket: &Ticket) -> CounterUpdate {
    let limit = Limit {
        algorithm: Algorithm::TokenBucket,
        window: Window::Span(ticket.lifetime + GRACE),
        rate: 1,
        capacity: 1,
    };
    CounterUpdate::on(Tier::new("settled", Allowance::Rate(limit), Terms::default()).into(), stands_for(ticket))
}

async fn was_settled_by_earlier_release(session: &Session, ticket: &Ticket) -> Result<bool, NoAnswer> {
    let standings = session.apply(Operation::Peek, HoldId::default(), &[on_ticket(ticket)]).await;
    Ok(standings.map_err(|_| NoAnswer { may_have_run: false })?.iter().flatten().any(|standing| standing.used > 0))
}
