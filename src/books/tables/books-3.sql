-- A target is the name under which a rule is stored and a client's ID, with a colon between.
CREATE TABLE penstock_overrides (
    target {name} NOT NULL PRIMARY KEY,
    key TEXT NOT NULL,
    -- A JSON object with limit or times.
    change TEXT NOT NULL,
    reason TEXT,
    ends BIGINT NOT NULL
) {keyed};
INSERT INTO penstock_tallies VALUES ('override changes', 0), ('override imports', 0);
