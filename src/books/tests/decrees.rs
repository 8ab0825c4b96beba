use super::*;

on_both_databases!(only_running_bans_take_room, only_the_first_import_counts);

fn ban(target: &str, ends: u64) -> StoredDecree {
    StoredDecree { target: target.into(), terms: ["ip".into(), target.into()], reason: None, ends }
}

async fn only_running_bans_take_room(place: Place) {
    let book = place.open().await.0.decrees(DecreeKind::Ban).unwrap();
    let fits = async |target, ends, now| book.put(ban(target, ends), now, 1).await.unwrap().is_some();
    assert_eq!([fits("a", 10, 1).await, fits("b", 30, 1).await, fits("a", 20, 1).await], [true, false, true]);
    assert_eq!([fits("b", 30, 19).await, fits("b", 30, 20).await], [false, true]);
    assert_eq!(book.read(20).await.unwrap().decrees, [ban("b", 30)]);
}

async fn only_the_first_import_counts(place: Place) {
    let book = place.open().await.0.decrees(DecreeKind::Ban).unwrap();
    book.put(ban("a", 10), 1, 9).await.unwrap();
    book.import(vec![ban("a", 20), ban("b", 20)]).await.unwrap();
    book.put(ban("b", 0), 1, 9).await.unwrap();
    book.import(vec![ban("b", 20)]).await.unwrap();
    let page = book.read(1).await.unwrap();
    assert_eq!((page.has_imported, page.decrees), (true, vec![ban("a", 10)]));
}
