//! Long lists, a packet at a time.

use roost_proto::verbs::Page;

/// An agent takes under 1 KiB in JSON, so a page fits a packet.
const PAGE_ITEMS: usize = 1_500;

/// The first page of what is sorted by name.
pub(super) fn page<T, N>(mut items: impl Iterator<Item = T>, name: impl Fn(&T) -> N) -> Page<T, N> {
    let first: Vec<T> = items.by_ref().take(PAGE_ITEMS).collect();
    let next = items.next().and(first.last()).map(name);
    Page { items: first, next }
}
