//! Long lists, a packet at a time.

use roost_proto::verbs::Page;

/// So many KiB fit a packet.
const PAGE_KIB: usize = 1_500;

/// The first page of what is sorted by name, and takes under 1 KiB each in JSON.
pub(super) fn page<T, N>(items: impl Iterator<Item = T>, name: impl Fn(&T) -> N) -> Page<T, N> {
    page_by_size(items, name, |_| 1)
}

/// `kib` is the most that an item takes.
pub(super) fn page_by_size<T, N>(
    items: impl Iterator<Item = T>,
    name: impl Fn(&T) -> N,
    kib: impl Fn(&T) -> usize,
) -> Page<T, N> {
    let mut items = items.peekable();
    let mut first = Vec::new();
    let mut taken = 0;
    while let Some(item) = items.next_if(|_| taken < PAGE_KIB) {
        taken += kib(&item);
        first.push(item);
    }
    let next = items.peek().and(first.last()).map(name);
    Page { items: first, next }
}
