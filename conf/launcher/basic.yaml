# One job after another, in the sweep's own process.
plugin: basic
