//! Which filters a topic matches. The embedded rumqttd router decides that for every published message.
//!
//! rumqttd compares each new topic with every filter that it holds, keeps a log for each, and forgets neither filters
//! nor topics. So three things stand around it, none of which ever finds a match:
//!
//! - *Preselection.* It is given a filter only when a topic arrives that starts with the filter's stem, which is the
//!   levels before its first wildcard.
//! - *A cache* of its answers. A new filter voids only those whose topics start with its stem.
//! - *Replacement*, when it has grown or died. All state is here, so nothing is lost by that.

mod link;

use std::rc::Rc;

use foldhash::HashMap;
use roost_proto::filter::stem;
use slab::Slab;
use smallvec::SmallVec;

use self::link::Link;

/// The kept answers may take this many bytes, plus [`ANSWER_BYTES_PER_FILTER`] for each filter.
const ANSWER_BYTES: usize = 4 << 20;
/// Room for two topics. Each subscription is charged for it.
const ANSWER_BYTES_PER_FILTER: usize = 320;
/// What an answer costs beside its topic.
const ANSWER_OVERHEAD: usize = 96;

/// It is used again once its filter has been removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FilterId(usize);

type FilterIds = SmallVec<[FilterId; 2]>;

/// Grows with each new filter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Generation(u64);

struct Filter<T> {
    text: Rc<str>,
    added: Generation,
    value: T,
}

struct Answer {
    /// No filter up to then is missing from it. It may name some that have been removed since.
    holds_for: Generation,
    matches: FilterIds,
}

/// Filters, each with a `T` of the caller's.
#[derive(Default)]
pub(crate) struct Router<T> {
    filters: Slab<Filter<T>>,
    ids: HashMap<Rc<str>, FilterId>,
    /// The filters of each stem, oldest first.
    by_stem: HashMap<Box<str>, FilterIds>,
    answers: HashMap<Box<str>, Answer>,
    answer_bytes: usize,
    generation: Generation,
    link: Option<Link>,
}

/// The stems of all filters that could match the topic.
fn stems_of(topic: &str) -> impl Iterator<Item = &str> {
    topic
        .match_indices('/')
        .map(|(end, _)| &topic[..end])
        .chain([topic, ""])
}

impl<T: Default> Router<T> {
    /// Adds the filter if it is new.
    pub(crate) fn entry(&mut self, filter: &str) -> (FilterId, &mut T) {
        let id = self
            .ids
            .get(filter)
            .copied()
            .unwrap_or_else(|| self.add(filter));
        (id, self.get_mut(id))
    }

    fn add(&mut self, filter: &str) -> FilterId {
        self.generation.0 += 1;
        let text: Rc<str> = filter.into();
        let id = FilterId(self.filters.insert(Filter {
            text: text.clone(),
            added: self.generation,
            value: T::default(),
        }));
        self.ids.insert(text, id);
        self.by_stem
            .entry(stem(filter).into())
            .or_default()
            .push(id);
        id
    }

    pub(crate) fn get_mut(&mut self, id: FilterId) -> &mut T {
        &mut self.filters[id.0].value
    }

    pub(crate) fn remove(&mut self, id: FilterId) {
        let Filter { text, .. } = self.filters.remove(id.0);
        self.ids.remove(&text);
        if let Some(siblings) = self.by_stem.get_mut(stem(&text)) {
            siblings.retain(|sibling| *sibling != id);
            if siblings.is_empty() {
                self.by_stem.remove(stem(&text));
            }
        }
    }

    pub(crate) fn shrink(&mut self) {
        self.filters.shrink_to_fit();
        self.ids.shrink_to(2 * self.ids.len());
        self.by_stem.shrink_to(2 * self.by_stem.len());
    }

    /// Whether there is an answer for the topic that still holds.
    pub(crate) fn knows(&mut self, topic: &str) -> bool {
        let Some(answer) = self.answers.get_mut(topic) else {
            return false;
        };
        if answer.holds_for == self.generation {
            return true;
        }
        let since = answer.holds_for;
        let is_new = |id: &FilterId| {
            self.filters
                .get(id.0)
                .is_some_and(|filter| filter.added > since)
        };
        if stems_of(topic)
            .filter_map(|stem| self.by_stem.get(stem)?.last())
            .any(is_new)
        {
            return false;
        }
        // The id of a removed filter may have gone to one of the new ones.
        answer.matches.retain(|id| !is_new(id));
        answer.holds_for = self.generation;
        true
    }

    /// Visits the `T` of each filter that matches the topic.
    #[inline]
    pub(crate) fn route(&mut self, topic: &str, mut visit: impl FnMut(&mut T)) {
        let answer = loop {
            match self.answers.get(topic) {
                Some(answer) if answer.holds_for == self.generation => break answer,
                _ => self.learn(&[topic]),
            }
        };
        for id in &answer.matches {
            if let Some(filter) = self.filters.get_mut(id.0) {
                visit(&mut filter.value);
            }
        }
    }

    /// Asks rumqttd about several topics at once, which costs little more than asking about one.
    pub(crate) fn learn(&mut self, topics: &[&str]) {
        if self.answer_bytes > ANSWER_BYTES + ANSWER_BYTES_PER_FILTER * self.filters.len() {
            self.answers = HashMap::default();
            self.answer_bytes = 0;
        }
        let mut topics: Vec<&str> = topics
            .iter()
            .copied()
            .filter(|topic| !self.knows(topic))
            .collect();
        if topics.is_empty() {
            return;
        }
        topics.sort_unstable();
        topics.dedup();
        for (topic, matches) in topics.iter().zip(self.ask(&topics)) {
            let answer = Answer {
                holds_for: self.generation,
                matches,
            };
            if self.answers.insert((*topic).into(), answer).is_none() {
                self.answer_bytes += topic.len() + ANSWER_OVERHEAD;
            }
        }
    }

    /// The matches of each topic.
    fn ask(&mut self, topics: &[&str]) -> Vec<FilterIds> {
        let mut stems: Vec<&str> = topics.iter().copied().flat_map(stems_of).collect();
        stems.sort_unstable();
        stems.dedup();
        let candidates = stems
            .into_iter()
            .filter_map(|stem| self.by_stem.get(stem))
            .flatten();
        let candidates: Vec<&Rc<str>> = candidates.map(|id| &self.filters[id.0].text).collect();
        for _try in 0..3 {
            self.link
                .take_if(|link| link.is_overgrown(candidates.len()));
            let link = self.link.get_or_insert_with(Link::start);
            let mut matches = vec![FilterIds::new(); topics.len()];
            let found = |topic: usize, filter: &Rc<str>| {
                matches[topic].extend(self.ids.get(filter).copied())
            };
            if link.ask(&candidates, topics, found).is_ok() {
                return matches;
            }
            tracing::warn!("rumqttd's router has died, and is being replaced");
            self.link = None;
        }
        panic!("rumqttd's router dies each time it is started")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use roost_proto::filter;

    use super::*;

    fn random_levels(rng: &mut fastrand::Rng, wild: bool) -> String {
        let long = "x".repeat(1_500);
        let words = ["a", "b", "c", "d", "état", "", "$s", "+", "+", "+"];
        let mut levels: Vec<&str> = (0..rng.usize(1..5))
            .map(|_| words[rng.usize(..if wild { 10 } else { 7 })])
            .collect();
        match rng.u8(..40) {
            0 => levels.push(&long),
            1..12 if wild => *levels.last_mut().unwrap() = "#",
            _ => {}
        }
        Some(levels.join("/"))
            .filter(|text| !text.is_empty())
            .unwrap_or("/".into())
    }

    #[test]
    fn a_new_filter_voids_only_the_answers_that_it_can_affect() {
        let mut router = Router::<u8>::default();
        let (lamp, _) = router.entry("house/lamp");
        router.learn(&["house/lamp", "reply/ana/1", "reply/bob/1"]);
        router.remove(lamp);
        router.entry("reply/ana/#");
        assert_eq!(
            ["house/lamp", "reply/ana/1", "reply/bob/1"].map(|topic| router.knows(topic)),
            [true, false, true]
        );
        router.route("house/lamp", |_| {
            panic!("the new filter has the old one's id, and does not match")
        });
        router.entry("+/lamp");
        assert!(!router.knows("house/lamp"));
    }

    /// Hundreds of filters match hundreds of topics at once, so the link fills and is paused many times.
    #[test]
    fn the_router_equals_a_plain_matcher_across_pauses_deaths_and_rebuilds() {
        for seed in 0..4 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut router = Router::<String>::default();
            let mut model = BTreeMap::new();
            let mut matched = 0;
            for _ in 0..40 {
                for filter in (0..rng.usize(..80))
                    .map(|_| random_levels(&mut rng, true))
                    .collect::<Vec<_>>()
                {
                    if let Some(id) = model.remove(&filter) {
                        router.remove(id);
                    } else {
                        let (id, text) = router.entry(&filter);
                        text.clone_from(&filter);
                        model.insert(filter, id);
                    }
                }
                if rng.u8(..8) == 0 {
                    router.link.as_mut().map(Link::stop);
                }
                let topics: Vec<_> = (0..rng.usize(1..200))
                    .map(|_| random_levels(&mut rng, false))
                    .collect();
                router.learn(
                    &topics
                        .iter()
                        .skip(3)
                        .map(String::as_str)
                        .collect::<Vec<_>>(),
                );
                for topic in &topics {
                    let mut found = Vec::new();
                    router.route(topic, |filter| found.push(filter.clone()));
                    found.sort();
                    let expected: Vec<_> = model
                        .keys()
                        .filter(|filter| filter::covers(filter, topic))
                        .cloned()
                        .collect();
                    assert_eq!(found, expected, "seed {seed}, topic {topic}");
                    matched += found.len();
                }
            }
            assert!(matched > 10_000, "only {matched} matches were tried");
        }
    }
}
