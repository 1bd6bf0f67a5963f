'use strict';
const js = require('@eslint/js');
const globals = require('globals');

// The product's scripts run in a browser, and the tools' in Node.js.
const PRODUCT = ['src/**/*.js'];

module.exports = [
  {files: ['**/*.js', '**/*.mjs', 'tests/tools/trace-sql']},
  js.configs.recommended,
  {rules: {'eqeqeq': 'error', 'no-var': 'error', 'prefer-const': 'error', 'no-eval': 'error'}},
  {files: PRODUCT, languageOptions: {sourceType: 'script', globals: globals.browser}},
  {ignores: PRODUCT, languageOptions: {globals: globals.node}},
  {files: ['tests/e2e/**/*.js'], languageOptions: {globals: globals.browser}},
];
