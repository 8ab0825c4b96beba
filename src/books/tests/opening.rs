use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::test_servers::postgres_server::PASSWORD;

on_both_databases!(a_second_gateway_without_redis_waits_for_the_first, a_newer_schema_is_refused, version_1_opens);

#[tokio::test]
async fn nothing_is_made_until_something_is_written() {
    let place = Place::in_data();
    let (books, data) = (place.alone(Duration::ZERO), place.settings.data.clone().unwrap());
    let (folios, outbox) = (books.folios().unwrap(), books.outbox());
    books.start(false).await.unwrap();
    assert_eq!(content(&*folios, key("m", 1)).await, None);
    assert_eq!((outbox.load(ItemKind::Slip).await, outbox.adopt(ItemKind::Slip).await), (Ok(vec![]), Ok(vec![])));
    assert!(folios.is_up() && outbox.lasts() && books.status().is_none() && !data.exists());

    put(&*folios, vec![folio(key("m", 1), "first")]).await.unwrap();
    outbox.write(ItemKind::Slip, vec![(vec![1], Some(vec![]))]).await.unwrap();
    let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert!(fs::read_dir(&data).unwrap().all(|file| mode(file.unwrap().path()) == 0o600) && mode(data) == 0o700);
    books.close().await;

    let books = place.alone(Duration::ZERO);
    books.start(false).await.unwrap();
    assert_eq!(content(&*books.folios().unwrap(), key("m", 1)).await.unwrap(), "first");
}

#[tokio::test]
async fn data_that_can_not_be_written_stops_only_a_gateway_without_redis() {
    let place = Place::in_data();
    fs::write(place.settings.data.as_ref().unwrap(), "a file is in the way").unwrap();
    let alone = place.alone(Duration::ZERO);
    assert_eq!(alone.start(false).await, Ok(()));
    assert_says(alone.start(true).await, &["--data", "books.db"]);

    let with_redis = Books::new(&place.settings, true, MAX_KEYS, Duration::ZERO);
    assert_eq!(with_redis.start(true).await, Ok(()));
    assert!(with_redis.folios().is_none() && !with_redis.outbox().lasts());
}

async fn a_second_gateway_without_redis_waits_for_the_first(place: Place) {
    let first = place.alone(Duration::ZERO);
    first.start(true).await.unwrap();
    first.outbox().write(ItemKind::Slip, vec![(vec![1], Some(vec![2]))]).await.unwrap();
    assert_says(place.alone(Duration::from_millis(200)).start(true).await, &["another gateway"]);

    let second = place.alone(PATIENCE);
    let stop = async {
        sleep(Duration::from_millis(200)).await;
        first.close().await;
    };
    assert_eq!(tokio::join!(second.start(true), stop).0, Ok(()));
    assert_eq!(second.outbox().load(ItemKind::Slip).await.unwrap(), [(vec![1], vec![2])]);
}

async fn a_newer_schema_is_refused(place: Place) {
    place.open().await.0.close().await;
    place.directly(|db| db.set_schema_version(99).unwrap()).await;
    let stored = || ["named.db", "named.db-wal"].map(|name| fs::read(place.folder.path().join(name)).ok());
    let before = stored();
    let name = place.settings.database.as_ref().unwrap().to_string();
    assert_says(place.alone(Duration::ZERO).start(false).await, &[&name, "newer", "99"]);
    assert_eq!(place.directly(|db| db.schema_version().unwrap()).await, 99);
    assert!(stored() == before);
}

#[tokio::test]
async fn a_damaged_file_is_refused_and_left_as_it_is() {
    let place = Place::sqlite();
    let (books, folios) = place.open().await;
    put(&*folios, (0..2000).map(|client| folio(key("m", client), "content")).collect()).await.unwrap();
    books.close().await;
    for name in ["named.db", "data/outbox-1.db"] {
        let path = place.folder.path().join(name);
        let whole = fs::read(&path).unwrap();
        let scribbled = [&whole[..whole.len() - 4096], &[0x55; 4096]].concat();
        for damaged in [&scribbled[..], &whole[..whole.len() / 2], b"this is no database"] {
            fs::write(&path, damaged).unwrap();
            assert_says(place.alone(PATIENCE).start(false).await, &[name, "damaged"]);
            assert!(fs::read(&path).unwrap() == damaged);
        }
        fs::write(&path, whole).unwrap();
    }
}

#[tokio::test]
async fn books_that_have_been_emptied_are_not_taken_for_new_ones() {
    let place = Place::in_data();
    let books = place.alone(PATIENCE);
    books.start(true).await.unwrap();
    books.close().await;
    for left in ["", "S"] {
        fs::write(place.settings.data.as_ref().unwrap().join("books.db"), left).unwrap();
        assert_says(place.alone(PATIENCE).start(true).await, &["books.db", "damaged"]);
    }
}

#[tokio::test]
async fn the_file_of_another_program_is_refused() {
    let place = Place::sqlite();
    place.directly(|db| db.script("CREATE TABLE orders (id INTEGER)").unwrap()).await;
    assert_says(place.alone(Duration::ZERO).start(false).await, &["another program"]);
}

async fn version_1_opens(place: Place) {
    let fixture = |name| format!("{}/tests/data/books/{name}", env!("CARGO_MANIFEST_DIR"));
    match &place.server {
        Some(server) => drop(server.query(&fs::read_to_string(fixture("books-1.sql")).unwrap())),
        None => drop(fs::copy(fixture("books-1.db"), place.folder.path().join("named.db")).unwrap()),
    }
    fs::create_dir(place.folder.path().join("data")).unwrap();
    fs::copy(fixture("outbox-1.db"), place.folder.path().join("data/outbox-1.db")).unwrap();

    let (books, folios) = place.open().await;
    assert_eq!(content(&*folios, key("monthly", 1)).await.unwrap(), "folio");
    let (id, reason) = (Some("order-7".into()), Some("paid".into()));
    let grant = LedgerEntry { number: 1, time: 1000, kind: EntryKind::Grant, amount: 50, balance: 40, id, reason };
    assert_eq!(folios.entries(key("monthly", 1), 9, 9).await.unwrap(), [grant]);
    assert_eq!(folios.granted_rules().await.unwrap(), [GrantedRule { rule: "monthly".into(), key: "account".into() }]);
    let [ban] = &books.decrees(DecreeKind::Ban).unwrap().read(0).await.unwrap().decrees[..] else {
        panic!("not one ban")
    };
    assert_eq!((&*ban.target, ban.reason.as_deref()), ("192.0.2.0/24", Some("abuse")));
    let (report, found) = tokio::sync::oneshot::channel();
    let edit = |found: Found| report.send(found.claims).map(|()| Written::default()).unwrap();
    folios.change(vec![], vec![ClaimId(2u128.to_be_bytes())], Box::new(edit)).await.unwrap();
    assert_eq!(found.await.unwrap(), [Some("claim".into())]);
    for (kind, item) in [(ItemKind::Slip, "a"), (ItemKind::Settlement, "b"), (ItemKind::Event, "c")] {
        assert_eq!(books.outbox().load(kind).await.unwrap(), [(vec![1], item.into())]);
    }
}

#[tokio::test]
async fn postgres_is_reached_by_tls_and_a_wrong_url_stops_the_start() {
    let identity = || rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let own = identity();
    let place = Place::postgres(PostgresServer::guarded(&own.cert.pem(), &own.signing_key.serialize_pem()));
    let [trusted, other] = [("own.pem", own), ("other.pem", identity())].map(|(name, identity)| {
        let path = place.folder.path().join(name);
        fs::write(&path, identity.cert.pem()).unwrap();
        format!("sslrootcert={}", path.display())
    });
    let start = async |url: String| {
        let settings = BooksSettings { data: None, database: Some(url.parse().unwrap()) };
        let books = Books::new(&settings, true, MAX_KEYS, Duration::ZERO);
        books.start(true).await.map(|()| books.status().unwrap().up)
    };
    let url = place.server().url();
    assert_eq!(start(url.clone()).await, Ok(true));
    assert_eq!(start(format!("{url}?sslmode=require")).await, Ok(true));
    assert_eq!(start(format!("{url}?sslmode=verify-ca&{trusted}")).await, Ok(true));
    let by_name = url.replace("127.0.0.1", "localhost");
    assert_eq!(start(format!("{by_name}?hostaddr=127.0.0.1&sslmode=verify-full&{trusted}")).await, Ok(true));

    assert_says(start(format!("{url}?sslmode=verify-full&{trusted}")).await, &["subjectAltName"]);
    assert_says(start(format!("{url}?sslmode=require&{other}")).await, &["sslrootcert"]);
    assert_says(start(format!("{url}?sslmode=disable")).await, &["no encryption"]);
    assert_says(start(url.replace(PASSWORD, "wrong-s3cret")).await, &["password authentication failed"]);
    assert_says(start(format!("{url}_missing")).await, &["postgres_missing", "does not exist"]);
}
