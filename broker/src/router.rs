//! Which filters a topic matches. The embedded rumqttd router decides that, and nothing else in the broker does.
//!
//! rumqttd compares each new topic with every filter that it holds, keeps a log for each, and forgets neither filters
//! nor topics. So it is given a filter only when a topic arrives that starts with the filter's literal levels, it is
//! replaced when it has grown, and its answers are kept until the next new filter. All state is here, so a router
//! that has died is replaced in the same way.

mod link;

use std::rc::Rc;

use foldhash::HashMap;
use roost_proto::filter::stem;
use slab::Slab;
use smallvec::SmallVec;

use self::link::Link;

pub(crate) type FilterId = usize;
type Matches = SmallVec<[FilterId; 2]>;

/// The kept answers may take this many bytes, plus [`ANSWER_BYTES_PER_FILTER`] for each filter.
const ANSWER_BYTES: usize = 4 << 20;
/// Room for the handful of topics that each agent adds.
const ANSWER_BYTES_PER_FILTER: usize = 2_048;
/// What an answer costs beside its topic.
const ANSWER_OVERHEAD: usize = 96;

/// Filters, each with a `T` of the caller's.
pub(crate) struct Router<T> {
    filters: Slab<(Rc<str>, T)>,
    ids: HashMap<Rc<str>, FilterId>,
    /// Filters by the text before their first wildcard.
    by_stem: HashMap<Box<str>, Matches>,
    /// Each with the `generation` for which it holds. It may name filters that have been removed since.
    answers: HashMap<Box<str>, (u64, Matches)>,
    answer_bytes: usize,
    generation: u64,
    link: Option<Link>,
}

impl<T> Default for Router<T> {
    fn default() -> Self {
        let (ids, by_stem, answers) = Default::default();
        Self { filters: Slab::new(), ids, by_stem, answers, answer_bytes: 0, generation: 0, link: None }
    }
}

impl<T: Default> Router<T> {
    /// Adds the filter if it is new.
    pub(crate) fn entry(&mut self, filter: &str) -> (FilterId, &mut T) {
        let id = self.ids.get(filter).copied().unwrap_or_else(|| {
            let text: Rc<str> = filter.into();
            let id = self.filters.insert((text.clone(), T::default()));
            self.ids.insert(text, id);
            self.by_stem.entry(stem(filter).into()).or_default().push(id);
            self.generation += 1;
            id
        });
        (id, &mut self.filters[id].1)
    }

    pub(crate) fn get_mut(&mut self, id: FilterId) -> &mut T {
        &mut self.filters[id].1
    }

    pub(crate) fn remove(&mut self, id: FilterId) {
        let (filter, _) = self.filters.remove(id);
        self.ids.remove(&filter);
        if let Some(siblings) = self.by_stem.get_mut(stem(&filter)) {
            siblings.retain(|sibling| *sibling != id);
            if siblings.is_empty() {
                self.by_stem.remove(stem(&filter));
            }
        }
    }

    pub(crate) fn knows(&self, topic: &str) -> bool {
        self.answers.get(topic).is_some_and(|(generation, _)| *generation == self.generation)
    }

    /// Visits the `T` of each filter that matches the topic.
    pub(crate) fn route(&mut self, topic: &str, mut visit: impl FnMut(&mut T)) {
        loop {
            match self.answers.get(topic) {
                Some((generation, matches)) if *generation == self.generation => {
                    return matches
                        .iter()
                        .for_each(|&id| self.filters.get_mut(id).into_iter().for_each(|(_, it)| visit(it)));
                }
                _ => self.learn(&[topic]),
            }
        }
    }

    /// Asks rumqttd about several topics at once, which costs little more than asking about one.
    pub(crate) fn learn(&mut self, topics: &[&str]) {
        if self.answer_bytes > ANSWER_BYTES + ANSWER_BYTES_PER_FILTER * self.filters.len() {
            (self.answers, self.answer_bytes) = Default::default();
        }
        let mut topics: Vec<&str> = topics.iter().copied().filter(|topic| !self.knows(topic)).collect();
        topics.sort_unstable();
        topics.dedup();
        let mut stems: Vec<&str> = (topics.iter())
            .flat_map(|topic| topic.match_indices('/').map(|(end, _)| &topic[..end]).chain([*topic, ""]))
            .collect();
        stems.sort_unstable();
        stems.dedup();
        let candidates = stems.into_iter().filter_map(|stem| self.by_stem.get(stem)).flatten();
        let candidates: Vec<&Rc<str>> = candidates.map(|&id| &self.filters[id].0).collect();

        let mut deaths = 0;
        let matches = loop {
            self.link.take_if(|link| link.is_overgrown(candidates.len()));
            let link = self.link.get_or_insert_with(Link::start);
            let mut matches = vec![Matches::new(); topics.len()];
            let found = |topic: usize, filter: &Rc<str>| matches[topic].extend(self.ids.get(filter).copied());
            if link.ask(&candidates, &topics, found).is_ok() {
                break matches;
            }
            deaths += 1;
            assert!(deaths < 3, "rumqttd's router dies each time it is started");
            tracing::warn!("rumqttd's router has died, and is being replaced");
            self.link = None;
        };
        for (topic, matches) in topics.into_iter().zip(matches) {
            if self.answers.insert(topic.into(), (self.generation, matches)).is_none() {
                self.answer_bytes += topic.len() + ANSWER_OVERHEAD;
            }
        }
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
        let mut levels: Vec<&str> =
            (0..rng.usize(1..5)).map(|_| words[rng.usize(..if wild { 10 } else { 7 })]).collect();
        match rng.u8(..40) {
            0 => levels.push(&long),
            1..12 if wild => *levels.last_mut().unwrap() = "#",
            _ => {}
        }
        Some(levels.join("/")).filter(|text| !text.is_empty()).unwrap_or("/".into())
    }

    /// Hundreds of filters match hundreds of topics at once, so the link fills and is paused many times.
    #[test]
    fn the_router_equals_a_plain_matcher_across_pauses_deaths_and_rebuilds() {
        for seed in 0..4 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut router, mut model) = (Router::<String>::default(), BTreeMap::new());
            let mut matched = 0;
            for _ in 0..40 {
                for filter in (0..rng.usize(..80)).map(|_| random_levels(&mut rng, true)).collect::<Vec<_>>()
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
                    router.link.iter_mut().for_each(Link::stop);
                }
                let topics: Vec<_> = (0..rng.usize(1..200)).map(|_| random_levels(&mut rng, false)).collect();
                router.learn(&topics.iter().skip(3).map(String::as_str).collect::<Vec<_>>());
                for topic in &topics {
                    let mut found = Vec::new();
                    router.route(topic, |filter| found.push(filter.clone()));
                    found.sort();
                    let expected: Vec<_> =
                        model.keys().filter(|filter| filter::covers(filter, topic)).cloned().collect();
                    assert_eq!(found, expected, "seed {seed}, topic {topic}");
                    matched += found.len();
                }
            }
            assert!(matched > 10_000, "only {matched} matches were tried");
        }
    }
}
