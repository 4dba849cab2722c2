-- What the catalog says of the tables whose schemas are in $2 and whose names are in $3, for the
-- publication $1. It has one row for each that exists: its place, and a `LoggedTable` as JSON.
-- It takes no lock that a long ALTER TABLE would keep it waiting for, except on partitions.
WITH RECURSIVE publication AS (
    SELECT oid, xmin::text AS version, puballtables FROM pg_publication WHERE pubname = $1
), published AS MATERIALIZED (
    -- As JSON, since the columns for row filters and column lists came with version 15.
    SELECT c.oid AS id, to_jsonb(t) AS entry
    FROM pg_publication_tables t
    JOIN pg_namespace n ON n.nspname = t.schemaname
    JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = t.tablename
    WHERE t.pubname = $1
), asked AS (
    SELECT a.place, c.oid AS id, n.oid AS schema_id, n.nspname, c.relname, c.relkind, c.relreplident
    FROM unnest($2::text[], $3::text[]) WITH ORDINALITY a (schema, name, place)
    JOIN pg_namespace n ON n.nspname = coalesce(a.schema, current_schema())
    JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = a.name
), tree AS (
    SELECT id AS root, id FROM asked
    UNION ALL
    SELECT t.root, i.inhrelid FROM tree t
    JOIN pg_inherits i ON i.inhparent = t.id
    JOIN pg_class c ON c.oid = i.inhrelid AND c.relispartition
), parts AS (
    SELECT
        t.root,
        bool_and(c.relkind IN ('r', 'p') AND c.relpersistence = 'p') AS is_logged,
        bool_or(p.id IS NOT NULL) FILTER (WHERE t.id = t.root) AS is_root_published,
        bool_and(p.id IS NOT NULL) FILTER (WHERE c.relkind <> 'p') AS are_leaves_published,
        bool_or(r.oid IS NOT NULL OR (SELECT puballtables FROM publication)) AS is_named,
        bool_or(p.entry ->> 'rowfilter' IS NOT NULL) AS has_row_filter,
        bool_and(c.relreplident <> 'n' AND EXISTS (
            SELECT FROM pg_index i WHERE i.indrelid = c.oid AND i.indimmediate
            AND CASE c.relreplident WHEN 'i' THEN i.indisreplident ELSE i.indisprimary END
        )) AS is_keyed,
        sum(greatest(c.relpages, 0)) AS pages,
        array_agg(p.entry -> 'attnames') FILTER (WHERE jsonb_typeof(p.entry -> 'attnames') = 'array')
            AS column_lists,
        json_agg(json_build_object(
            'relation', c.oid::int8,
            'file', concat(c.relfilenode, '/', r.oid),
            'is_empty', CASE WHEN c.relispartition
                THEN coalesce(pg_relation_size(c.oid) = 0, false) ELSE false END
        ) ORDER BY t.id <> t.root, t.id) AS storage,
        concat(min(r.oid::int8) FILTER (WHERE t.id = t.root)) AS membership
    FROM tree t
    JOIN pg_class c ON c.oid = t.id
    LEFT JOIN published p ON p.id = t.id
    LEFT JOIN pg_publication_rel r ON r.prrelid = t.id AND r.prpubid = (SELECT oid FROM publication)
    GROUP BY t.root
)
SELECT a.place, json_build_object(
    'name', json_build_object('schema', a.nspname, 'name', a.relname),
    'sql_name', format('%I.%I', a.nspname, a.relname),
    'is_partitioned', a.relkind = 'p',
    'is_logged', p.is_logged,
    'is_published', p.is_root_published OR coalesce(p.are_leaves_published, p.is_named, false),
    'has_row_filter', p.has_row_filter,
    'is_readable', has_schema_privilege(a.schema_id, 'USAGE') AND has_table_privilege(a.id, 'SELECT'),
    'closed_schema',
        CASE WHEN NOT has_schema_privilege(a.schema_id, 'USAGE') THEN quote_ident(a.nspname) END,
    'is_keyed', p.is_keyed,
    'pages', p.pages,
    'unlogged_columns', coalesce(c.unlogged, '[]'),
    'layout', json_build_object(
        'identity', concat_ws('/', a.id, p.membership,
            (SELECT concat(oid, '/', version) FROM publication), (SCHEMA_MEMBERSHIP)),
        'key', coalesce((
            SELECT json_agg(t.attname ORDER BY k.place)
            FROM pg_index i, unnest(i.indkey) WITH ORDINALITY k (attnum, place), pg_attribute t
            WHERE i.indrelid = a.id AND i.indimmediate AND k.place <= i.indnkeyatts
            AND CASE a.relreplident WHEN 'i' THEN i.indisreplident ELSE i.indisprimary END
            AND t.attrelid = a.id AND t.attnum = k.attnum
        ), '[]'),
        'columns', coalesce(c.logged, '[]'),
        'storage', p.storage
    )
)::text
FROM asked a
JOIN parts p ON p.root = a.id,
LATERAL (
    SELECT
        json_agg(t.attname ORDER BY t.attnum) FILTER (WHERE NOT is_logged) AS unlogged,
        json_agg(json_build_object(
            'name', t.attname,
            'definition', concat_ws('/', t.attnum, t.atttypid, t.atttypmod),
            -- A partitioned table has no rows, so only its partitions say that a default fills them.
            'is_filled', EXISTS (
                SELECT FROM json_array_elements(p.storage) s
                JOIN pg_attribute f ON f.attrelid = (s ->> 'relation')::oid AND f.attname = t.attname
                WHERE f.atthasmissing
            )
        ) ORDER BY t.attnum) FILTER (WHERE is_logged) AS logged
    FROM pg_attribute t, LATERAL (
        SELECT t.attgenerated = '' AND NOT EXISTS (
            SELECT FROM unnest(p.column_lists) list WHERE NOT list ? t.attname::text
        ) AS is_logged
    ) l
    WHERE t.attrelid = a.id AND t.attnum > 0 AND NOT t.attisdropped
) c
