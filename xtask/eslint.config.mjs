// The type checker knows the browser's globals, and finds undefined names.
import js from "@eslint/js";

export default [js.configs.recommended, { rules: { "no-undef": "off", eqeqeq: "error" } }];
