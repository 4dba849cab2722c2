use std::sync::Arc;

use arrow::{
    array::{ArrayRef, RecordBatch, new_null_array},
    datatypes::{DataType, Field, Schema as ArrowSchema, SchemaRef},
    json::ReaderBuilder,
};
use futures::{StreamExt, TryStreamExt, stream};
use lakemark_core::{
    Result,
    ports::sql::{Engine, Environment, Relation},
};
use lakemark_formats::{RESCUED, Schema, Type, Tz, in_table_types, render};

use crate::DataFusion;

fn environment() -> Environment {
    let now = "2026-10-17T20:00:00Z".parse().unwrap();
    Environment { zone: Tz::Asia__Tokyo, now, memory_bytes: 64 << 20, threads: 2 }
}

fn schema(columns: &str) -> Schema {
    let Ok(Type::Struct(columns)) = format!("struct<{columns}>").parse() else { unreachable!() };
    Schema { columns }
}

/// `rows` are JSON arrays, back to back. A `binary` column stands for one that has no type yet.
fn batch(columns: &str, rows: &str) -> RecordBatch {
    let field = |column: &lakemark_formats::Field| match &column.ty {
        Type::Binary => Field::new(&column.name, DataType::Null, true),
        ty => Field::new(column.source.replace(' ', "_"), ty.to_arrow().unwrap(), true),
    };
    let schema =
        Arc::new(ArrowSchema::new(schema(columns).columns.iter().map(field).collect::<Vec<_>>()));
    let reader =
        ReaderBuilder::new(schema.clone()).with_struct_mode(arrow::json::StructMode::ListOnly);
    let batch = reader.build(rows.as_bytes()).unwrap().next();
    batch.map_or_else(|| RecordBatch::new_empty(schema), Result::unwrap)
}

struct Table(&'static str, RecordBatch);

impl Relation for Table {
    fn name(&self) -> &str {
        self.0
    }

    fn schema(&self) -> SchemaRef {
        self.1.schema()
    }

    fn row_counts(&self) -> Vec<Option<u64>> {
        vec![None]
    }

    fn bounds(&self, column: usize) -> Result<[ArrayRef; 2]> {
        Ok([(); 2].map(|()| new_null_array(self.1.column(column).data_type(), 1)))
    }

    fn read(
        &self,
        _: &[usize],
        columns: &[usize],
    ) -> stream::BoxStream<'static, Result<RecordBatch>> {
        stream::iter([Ok(self.1.project(columns).unwrap())]).boxed()
    }
}

fn tables() -> Vec<Arc<dyn Relation>> {
    let shops =
        batch("Shop:long,City:string", r#"[1,"Osaka"] [2,"Kyoto"] [2,"Nara"] [null,"Nowhere"]"#);
    let big = batch(
        "n:long,d:decimal(38,0)",
        &format!(r#"[{},"{}"] "#, i64::MAX, "9".repeat(38)).repeat(2),
    );
    vec![Arc::new(Table("shops", shops)), Arc::new(Table("big-ones", big))]
}

/// Such as `id city: 1 Osaka; 2 null`.
fn spelt(rows: &RecordBatch) -> String {
    let rows = in_table_types(rows).unwrap();
    let cell = |values: &ArrayRef, row| {
        let mut json = String::new();
        render::json(values, row, &mut json);
        json.trim_matches('"').to_owned()
    };
    let row =
        |row| rows.columns().iter().map(|values| cell(values, row)).collect::<Vec<_>>().join(" ");
    let names: Vec<_> =
        rows.schema_ref().fields().iter().map(|field| field.name().as_str()).collect();
    format!("{}: {}", names.join(" "), (0..rows.num_rows()).map(row).collect::<Vec<_>>().join("; "))
}

/// The result with the origin of each row, or the error with its row.
fn by_row(sql: &str, source: &RecordBatch) -> String {
    let run = || {
        let query = DataFusion.query(sql)?;
        query.check_row_by_row()?;
        query.for_rows(&source.schema(), &tables(), environment())?.apply(source)
    };
    match run() {
        Ok((rows, origins)) => format!("{} from {:?}", spelt(&rows), origins.values().to_vec()),
        Err(error) => format!("{:?} {error}", error.row()),
    }
}

async fn whole(sql: &str) -> String {
    let run = async {
        let query = DataFusion.query(sql)?.for_tables(&tables(), environment())?;
        let schema = query.schema();
        Ok::<_, lakemark_core::Error>(arrow::compute::concat_batches(
            &schema,
            &query.run().try_collect::<Vec<_>>().await?,
        )?)
    };
    run.await.map_or_else(|error| error.to_string(), |rows| spelt(&rows))
}

/// Each case is some SQL, and what its outcome must contain.
fn assert_all(cases: &[(&str, &str)], outcome: impl Fn(&str) -> String) {
    let outcomes = cases.iter().map(|(sql, expected)| (sql, expected, outcome(sql)));
    let wrong: Vec<_> =
        outcomes.filter(|(_, expected, found)| !found.contains(**expected)).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

fn orders() -> RecordBatch {
    batch(
        "OrderID:long,shop:long,qty:long,price:decimal(9,2),rate:double,tags:array<string>,\
         Buyer:struct<FirstName:string>,at:timestamp,doc:string,user:string,blank:binary",
        r#"[1,1,2,"1.10",0.1,["a","b"],["Ann"],"2026-10-17T16:00:00Z","{\"a\":[{\"b\":\"12\"}]}","u",null]
           [2,2,0,"2.50",1e300,[],null,null,null,"v",null]
           [3,null,7,null,null,["c"],["Bo"],null,"{}","w",null]"#,
    )
}

#[test]
fn names_match_as_columns_do_and_keep_their_spelling() {
    let cases = [
        (
            "select ORDERID, qty as Amount, user from SOURCE where qty = 2",
            "OrderID Amount user: 1 2 u",
        ),
        ("select buyer.firstname from source", "FirstName: Ann; null; Bo"),
        ("select s.\"BUYER\"['firstname'] as n from source s", "n: Ann; null; Bo"),
        (
            "select qty, qyt from source",
            "no column \"qyt\" at line 1, column 13 (\"qyt from source\"); did you mean `qty`?",
        ),
        ("select qty + 1 from source", "has no name. Give it a name of its own with AS"),
        ("select s.shop, shops.shop from source s, shops", "two columns \"shop\""),
        ("select 1 as _batch from source", "Lakemark's own"),
    ];
    assert_all(&cases, |sql| by_row(sql, &orders()));
}

#[test]
fn each_row_knows_the_row_that_made_it() {
    let join = |rest: &str| format!("select orderid as id, city from source {rest}");
    let cases = [
        ("select orderid, unnest(tags) as tag from source", "1 a; 1 b; 3 c from [0, 0, 2]"),
        (
            "select qty from source union all select shop from source where shop = 1",
            "2; 1; 0; 7 from [0, 0, 1, 2]",
        ),
        (
            &join("left join shops using (shop)"),
            "1 Osaka; 2 Kyoto; 2 Nara; 3 null from [0, 1, 1, 2]",
        ),
        (
            &join("s, shops where s.shop = shops.shop and city <> 'Nara'"),
            "1 Osaka; 2 Kyoto from [0, 1]",
        ),
        (
            &join("s left join shops on s.shop > shops.shop"),
            "1 null; 2 Osaka; 3 null from [0, 1, 2]",
        ),
        (
            "select orderid, city from shops right join source on source.shop = shops.shop",
            "2 Nara; 3 null from [0, 1, 1, 2]",
        ),
        (
            &join("join (select shop, min(city) as city from shops group by shop) using (shop)"),
            "1 Osaka; 2 Kyoto from",
        ),
        ("select qty from source where shop in (select shop from shops)", "2; 0 from [0, 1]"),
        ("select qty from source where qty not in (select shop from shops)", "qty:  from []"),
        (
            "select qty from source where qty not in (select shop from shops where shop > 0)",
            "0; 7 from",
        ),
        (
            "select qty from source s where qty = 7 or exists (select 1 from shops where shop = s.qty)",
            "2; 7 from",
        ),
        (
            "select (select count(*) from shops where shop = s.shop) as n from source s",
            "1; 2; 0 from",
        ),
        ("select qty from source where qty > (select max(shop) from shops)", "7 from [2]"),
        ("select (select shop from shops) as n from source", "has 4 rows"),
        (
            "with big as (select * from source where qty > 0) select qty from big",
            "2; 7 from [0, 2]",
        ),
        ("select 1 as one from source where false", "one:  from []"),
    ];
    assert_all(&cases, |sql| by_row(sql, &orders()));
}

#[test]
fn what_needs_several_rows_is_refused_with_its_place() {
    let cases = [
        ("select shop, sum(qty) from source group by shop", "GROUP BY at line 1, column 44"),
        ("select\n  count(*) as n from source", "an aggregate at line 2, column 3"),
        ("select rank() over (order by qty) as r from source", "a window function"),
        ("with s as (select * from source) select distinct qty from s", "DISTINCT"),
        ("select qty from source order by qty", "ORDER BY"),
        ("select qty from source limit 1", "derived table"),
        ("select qty from source union select qty from source", "UNION without duplicates"),
        (
            "select qty from source where qty = (select max(qty) from source)",
            "a subquery over `source`",
        ),
        ("select a.qty from source a join source b using (shop)", "a join of `source` with itself"),
        ("select city from source right join shops on qty = 1", "keeps a lookup's rows"),
        ("select qty from source union all select 1", "does not read `source`"),
        ("copy source to 'out.csv'", "a query, which starts with SELECT"),
        ("select 1; drop table shops", "Expected: EOF"),
        ("select * into other from source", "only a query"),
        ("select uper(user) as u from source", "did you mean `upper`?"),
        (&format!("select {}1 as n from source", "1 + ".repeat(9000)), "nests too deep"),
        (&format!("select {}1 from source", "(".repeat(9000)), "nests too deep"),
    ];
    assert_all(&cases, |sql| by_row(sql, &orders()));
}

#[tokio::test]
async fn what_would_be_answered_wrongly_is_refused() {
    let others = "(select shop from shops o where o.city = s.city)";
    for (sql, expected) in [
        ("select shop from shops a full join shops b using (shop)", "needs ON"),
        ("select shop from shops except all select 2", "leave out ALL"),
        ("select shop from shops tablesample (1 rows)", "TABLESAMPLE"),
        ("select 1 from shops, unnest(city) as u(t)", "in the select list"),
        (&format!("select city from shops s where shop not in {others}"), "misjudge nulls"),
        ("select 1 from shops where city = '' or 7 not in (select shop from shops)", "misjudge"),
        ("select shop in (select 1) as known from shops", "misjudge nulls"),
    ] {
        let found = whole(sql).await;
        assert!(found.contains(expected), "{sql}: {found}");
    }
}

#[test]
fn a_number_is_right_or_its_row_is_named() {
    let cases = [
        ("qty * 4611686018427387904", "Some(0) Arithmetic overflow"),
        ("-(qty - 9223372036854775807 - 1)", "Some(1) Arithmetic overflow"),
        ("rate * rate", "Some(1) overflow in 1e300 * 1e300"),
        (
            "cast(qty as decimal(38,0)) * cast('20000000000000000000000000000000000000' as \
             decimal(38,0))",
            "Some(2) overflow",
        ),
        ("10 / qty", "Some(1) division by zero"),
        ("10 % qty", "Some(1) division by zero"),
        ("rate / 0.0", "Some(0) division by zero"),
        ("qty <> 0 and 14 // qty = 2", "false; false; true"),
        ("case when qty <> 0 then 7 / qty end", "3.5; null; 1"),
        ("price * 1.1", "1.210; 2.750; null"),
        ("qty * 0.1", "0.2; 0.0; 0.7"),
        ("coalesce(price, 99999.99)", "1.10; 2.50; 99999.99 from"),
        ("case when qty = 7 then 1234567.89 else price end", "2.50; 1234567.89 from"),
        ("cast(1234567890123456789.12 as decimal(38,2))", "1234567890123456789.12;"),
        ("cast(1.005 as decimal(5,2))", "1.01;"),
        ("cast(qty * 1.1 as float) = 2.2", "true; false; false"),
        ("qty > 0 is distinct from true and qty = 0", "false; true; false"),
        ("doc -> 'a' -> 0 ->> 'b' || '!' = '12!'", "true; null; null"),
        ("rate = 0.1", "true; false; null"),
        ("rate > price", "false; true; null"),
        ("cast(price as int)", "1; 3; null"),
        ("cast(qty + 0.9 as long)", "3; 1; 8"),
        ("cast(user as int)", "Some(0) Cannot cast string 'u'"),
        ("try_cast(user as int)", "null; null; null"),
        ("cast(qty * 100 as tinyint)", "Some(0) Can't cast value 200"),
        ("cast(qty as timestamp)", "does not say its unit"),
        ("cast(get_json_object(doc, '$.a[0].b') as int)", "12; null; null"),
        ("doc -> 'a' -> 0 ->> 'b'", "12; null; null"),
    ];
    assert_all(&cases, |expr| by_row(&format!("select {expr} as x from source"), &orders()));
}

#[test]
fn times_are_in_the_jobs_zone() {
    let cases = [
        ("cast(at as date)", "2026-10-18;"),
        ("extract(hour from at)", "x: 1;"),
        ("date_trunc('day', at)", "2026-10-17T15:00:00Z;"),
        ("at = '2026-10-18 01:00:00'", "true;"),
        ("at = timestamp '2026-10-18 01:00:00'", "true;"),
        ("cast('9999-01-01 09:00:00' as timestamp)", "9999-01-01T00:00:00Z;"),
        ("to_timestamp('18/10/2026 01:00', '%d/%m/%Y %H:%M')", "2026-10-17T16:00:00Z;"),
        ("to_timestamp_seconds(qty)", "1970-01-01T00:00:02Z;"),
        ("from_unixtime(qty)", "1970-01-01T00:00:02Z;"),
        ("at >= date '2026-10-18'", "true;"),
        ("at between cast(at as date) and date '9999-12-31'", "true;"),
        ("coalesce(cast(at as date), at)", "2026-10-17T15:00:00Z;"),
        ("date '2026-10-18' + interval '5 hours'", "2026-10-17T20:00:00Z;"),
        ("date '2026-10-18' + interval '1 day'", "2026-10-19;"),
        ("to_unixtime(date '1970-01-02')", "54000;"),
        ("current_date", "2026-10-18;"),
    ];
    assert_all(&cases, |expr| by_row(&format!("select {expr} as x from source"), &orders()));
    let mixed = "select at from source union all select cast(at as date) from source";
    let mixed = by_row(mixed, &orders());
    assert!(mixed.contains("cast the dates to timestamp"), "{mixed}");
}

#[test]
fn a_column_without_a_type_gives_none_to_the_result() {
    let query = "select blank, blank is null as b, upper(blank) as c, \
                 cast(blank as date) as d from source";
    let typed = |sql: &str| {
        let plan = DataFusion
            .query(sql)
            .unwrap()
            .for_rows(&orders().schema(), &[], environment())
            .unwrap();
        plan.schema().fields().iter().map(|field| !field.data_type().is_null()).collect::<Vec<_>>()
    };
    assert_eq!(typed(query), [false, true, false, true]);
    assert_eq!(typed("select qty * blank as a from source"), [false]);
    let open = by_row("select coalesce(blank, 0) as a from source", &orders());
    assert!(open.contains("depends on \"blank\""), "{open}");
}

#[tokio::test]
async fn a_sum_is_exact_or_fails() {
    for (sql, expected) in [
        ("select sum(n) from \"big-ones\"", "overflow: a sum does not fit in long"),
        ("select sum(d) from \"big-ones\"", "overflow: a sum does not fit in decimal(38,0)"),
        ("select sum(n) over () from \"big-ones\"", "overflow"),
        (
            "select sum(n) filter (where false) as s, sum(distinct n) as t from \"big-ones\"",
            "null 9223372036854775807",
        ),
        ("select sum(cast(n as decimal(38,0))) as s from \"big-ones\"", "18446744073709551614"),
        (
            "select shop, sum(shop) as s from shops group by rollup(shop) having sum(shop) > 1 \
             order by s",
            "2 4; null 5",
        ),
        (
            "select sum(shop) over (order by city) as s, avg(shop) over () as a from shops order by city",
            "2 1.6",
        ),
    ] {
        let found = whole(sql).await;
        assert!(found.contains(expected), "{sql}: {found}");
    }
}

#[test]
fn a_column_is_traced_only_through_what_keeps_its_values_apart() {
    let cases = [
        (
            "select shop, count(*) as n from shops where city <> '' group by shop",
            "Some((\"shops\", \"shop\"))",
        ),
        ("select s.shop, n from shops s left join \"big-ones\" on n = shop", "Some"),
        ("select shop, rank() over (partition by shop order by city) as r from shops", "Some"),
        ("select distinct shop from shops order by shop", "Some"),
        ("select s.shop, n from \"big-ones\" left join shops s on n = shop", "None"),
        ("select shop, rank() over (order by city) as r from shops", "None"),
        ("select shop, (select count(*) from shops) as n from shops", "None"),
        ("select shop, count(*) as n from shops group by rollup(shop)", "None"),
        ("select shop + 1 as shop from shops", "None"),
        ("select max(shop) as shop from shops", "None"),
        ("select shop from shops limit 2", "None"),
    ];
    assert_all(&cases, |sql| {
        let query = DataFusion.query(sql).unwrap().for_tables(&tables(), environment()).unwrap();
        format!("{:?}", query.origin_of("Shop"))
    });
}

/// The answer for each row, as `T`, `F` or `?`.
fn judged(condition: &str) -> String {
    let columns = "amount:long,last name:string,zip:string,user-agent:string,order:long,\
                   at:timestamp,geo:struct<Lat:double>";
    let rows = batch(
        &format!("{columns},{RESCUED}:string"),
        r#"[1,"O'Hara","01234","x",1,"2026-10-17T15:00:00Z",[1.5],null]
           [2,"JP","n/a","y",0,"2026-10-17T14:59:59Z",[2.5],null]
           [null,"US",null,null,3,null,null,null]
           [null,"JP","7","x",4,null,null,"{\"amount\":\"many\"}"]"#,
    );
    let judge =
        || DataFusion.condition(condition)?.bind(&schema(columns), environment())?.evaluate(&rows);
    let letter = |answer: Option<bool>| answer.map_or('?', |holds| if holds { 'T' } else { 'F' });
    judge().map_or_else(
        |error| format!("{:?} {error}", error.row()),
        |answers| answers.iter().map(letter).collect(),
    )
}

#[test]
fn released_conditions_mean_what_they_did() {
    let cases = [
        ("amount > 1.5 or amount<=-3", "FT??"),
        ("not (amount = 1)", "FT??"),
        ("amount not = 1", "FT??"),
        ("amount < inf", "does not fit it"),
        ("geo.lat < inf", "TT??"),
        ("\"last name\" = 'O''Hara' OR amount IS NULL AND last_name in ('US', 'x')", "TFTF"),
        ("last_name not like 'J%' and amount is not null", "TFFF"),
        ("amount is null", "FFT?"),
        ("zip = 01234", "TF?F"),
        ("zip > 5", "which is text, by the number 5"),
        ("amount = '2' or amount like '1%'", "TT??"),
        ("user-agent = 'x' and order >= 1", "TF?T"),
        ("at >= '2026-10-18'", "TF??"),
        ("GEO.LAT > 2 and \"geo.lat\" is not null", "FTFF"),
        ("amout = 1", "which neither the file nor the table has"),
        (&vec!["amount = 2"; 2000].join(" or "), "FT??"),
    ];
    assert_all(&cases, judged);
}

#[test]
fn a_condition_may_be_any_sql_about_one_row() {
    let cases = [
        ("amount between 1 and \"order\"", "TF??"),
        ("coalesce(amount, 0) = 0", "FFT?"),
        ("amount-1 > 0", "FT??"),
        ("length(zip) = 5 or lower(last_name) ~ '^u'", "TFTF"),
        ("cast(at as date) = date '2026-10-18'", "TF??"),
        ("\"order\" <> 0 and 4 / \"order\" > 1", "TFTF"),
        ("4 / \"order\" > 1", "Some(1) division by zero"),
        ("amount", "must be true or false"),
        ("amount in (select 1)", "one row at a time"),
        ("sum(amount) > 1", "one row at a time"),
    ];
    assert_all(&cases, judged);
    for malformed in ["", "a =", "a = 'x", "(a = 1", "a = 1 b", "a ! 1", &"(".repeat(9999)] {
        assert!(DataFusion.condition(malformed).is_err(), "{malformed}");
    }
}
