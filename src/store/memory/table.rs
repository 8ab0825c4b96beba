//! A map from IDs that is also a dense list, and spends little memory beyond its entries.
//!
//! The entries lie in chunks that never move. A list that doubled would leave its old buffers with the allocator,
//! which came to as much again.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use crate::store::meter::RecordId;

const CHUNK: usize = 256;

type Chunks<V> = Vec<Vec<(RecordId, V)>>;

pub(super) struct Table<V> {
    /// Each is full, but for the last, which is not empty.
    chunks: Chunks<V>,
    places: HashTable<u32>,
    /// Seeded, since clients choose what the IDs are made of.
    hasher: RandomState,
}

impl<V> Table<V> {
    pub const MOST_ENTRIES: usize = u32::MAX as usize;

    pub fn new() -> Self {
        Self { chunks: Vec::new(), places: HashTable::new(), hasher: RandomState::default() }
    }

    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn place_of(&self, id: RecordId) -> Option<usize> {
        let found = self.places.find(self.hasher.hash_one(id), |&place| id_at(&self.chunks, place) == id);
        found.map(|&place| place as usize)
    }

    pub fn at(&mut self, place: usize) -> &mut V {
        &mut self.chunks[place / CHUNK][place % CHUNK].1
    }

    /// The ID must be new.
    pub fn push(&mut self, id: RecordId, value: V) {
        let (place, Self { chunks, places, hasher }) = (self.len(), self);
        if place.is_multiple_of(CHUNK) {
            chunks.push(Vec::with_capacity(CHUNK));
        }
        chunks[place / CHUNK].push((id, value));
        places.insert_unique(hasher.hash_one(id), place as u32, |&place| hasher.hash_one(id_at(chunks, place)));
    }

    /// The last entry takes its place.
    pub fn swap_remove(&mut self, place: usize) {
        let (last, Self { chunks, places, hasher }) = (self.len() - 1, self);
        if let Ok(gone) = places.find_entry(hasher.hash_one(id_at(chunks, place as u32)), |&it| it as usize == place) {
            gone.remove();
        }
        if let Some(entry) = chunks[last / CHUNK].pop()
            && let Some(moved) = places.find_mut(hasher.hash_one(entry.0), |&it| it as usize == last)
        {
            *moved = place as u32;
            chunks[place / CHUNK][place % CHUNK] = entry;
        }
        chunks.pop_if(|chunk| chunk.is_empty());
    }

    pub fn retain(&mut self, keep: impl Fn(&V) -> bool) {
        for place in (0..self.len()).rev() {
            if !keep(self.at(place)) {
                self.swap_remove(place);
            }
        }
        let Self { chunks, places, hasher } = self;
        if places.len() < places.capacity() / 8 {
            places.shrink_to(places.len() * 2, |&place| hasher.hash_one(id_at(chunks, place)));
        }
    }
}

fn id_at<V>(chunks: &Chunks<V>, place: u32) -> RecordId {
    chunks[place as usize / CHUNK][place as usize % CHUNK].0
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::store::{Allowance, ClientId, Meter, Terms};

    #[test]
    fn it_holds_what_a_plain_map_would() {
        let meter = Meter::new("rule", Allowance::Concurrency(1), Terms::default());
        let ids: Vec<_> = (0..4 * CHUNK).map(|n| meter.counter.of(ClientId::of([("n", n.to_string())]))).collect();
        let (mut table, mut model, mut rng) = (Table::new(), HashMap::new(), fastrand::Rng::with_seed(1));
        for round in 0..60 {
            for _ in 0..rng.usize(..2 * ids.len()) {
                let (id, value) = (*rng.choice(&ids).unwrap(), rng.u8(..));
                match (table.place_of(id), model.remove(&id)) {
                    (Some(place), Some(_)) => table.swap_remove(place),
                    (None, None) => {
                        table.push(id, value);
                        model.insert(id, value);
                    }
                    other => panic!("round {round}: {other:?}"),
                }
            }
            let least = rng.u8(..);
            table.retain(|&value| value > least);
            model.retain(|_, &mut value| value > least);
            assert_eq!((table.len(), table.chunks.len()), (model.len(), model.len().div_ceil(CHUNK)));
            for id in &ids {
                assert_eq!(table.place_of(*id).map(|place| *table.at(place)), model.get(id).copied());
            }
        }
    }
}
